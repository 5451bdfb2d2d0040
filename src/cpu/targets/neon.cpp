#include "cpu/prelude.h"

#include "cpu/kernels/table.h"
#include "cpu/simd/neon.h"

namespace regard::cpu {
namespace {

// 6 × 4 accumulators, 4 loaded vectors and a broadcast take 29 of the 32 registers.
struct Tuned : simd::Neon {
  static constexpr int strip_vectors = 4;
  static constexpr int accumulators = 24;
  static constexpr int decode_rows = 8;
};

constexpr Kernels<float> kernels = make_kernels<Tuned>();
constexpr LayerKernels layers = make_layer_kernels<Tuned>();

}  // namespace

constinit const Target neon_target{
    .name = "neon", .kernels = &kernels, .layers = &layers, .bfloat16_products = nullptr};

}  // namespace regard::cpu
