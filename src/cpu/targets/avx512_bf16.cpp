#include "cpu/prelude.h"

REGARD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "cpu/kernels/probes.h"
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

constexpr ProductRow rows[] = {{&formats::bfloat16, &formats::bfloat16, &paired_products<Tuned>}};

}  // namespace

constinit const Target avx512_bf16_target{
    .name = "avx512_bf16",
    .needs = feature::avx2 | feature::avx512 | feature::avx512_bf16,
    .products = rows,
    .probes = {.multiply = exercise<Tuned, Paired<Tuned>::Step>}};

}  // namespace regard::cpu
