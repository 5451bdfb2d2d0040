#include "cpu/prelude.h"

REGARD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "cpu/kernels/table.h"
#include "cpu/simd/avx512.h"
REGARD_END_TARGET

namespace regard::cpu {
namespace {

// 6 × 4 accumulators, 4 loaded vectors and a broadcast take 29 of the 32 registers.
struct Tuned : simd::Avx512<Tuned> {
  static constexpr int strip_vectors = 4;
  static constexpr int accumulators = 24;
  static constexpr int decode_rows = 28;
};

}  // namespace

constinit const Kernels<float> avx512_kernels = make_kernels<Tuned>();
constinit const LayerKernels avx512_layers = make_layer_kernels<Tuned>();
constinit const Target avx512_target{.name = "avx512",
                                     .kernels = &avx512_kernels,
                                     .layers = &avx512_layers,
                                     .bfloat16_products = nullptr};

}  // namespace regard::cpu
