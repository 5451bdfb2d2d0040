#include "cpu/prelude.h"

REGARD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "cpu/products/paired_products.h"
#include "cpu/simd/avx512_bf16.h"
REGARD_END_TARGET

namespace regard::cpu {
namespace {

// Only the products differ from the avx512 target. They share its other kernels, and so its strips.
struct Tuned : simd::Avx512Bf16<Tuned> {
  static constexpr int strip_vectors = 4;
  static constexpr int accumulators = 24;
};

constexpr Products<float> products = make_paired_products<Tuned>();

}  // namespace

constinit const Target avx512_bf16_target{.name = "avx512_bf16",
                                          .kernels = &avx512_kernels,
                                          .layers = &avx512_layers,
                                          .bfloat16_products = &products};

}  // namespace regard::cpu
