#include "cpu/prelude.h"

#include "cpu/kernels/table.h"
#include "cpu/simd/portable.h"

namespace regard::cpu {
namespace {

// Without FMA a product needs a spare register, and SSE2 has 16.
template <class Real>
struct Tuned : simd::Portable<Real> {
  static constexpr int strip_vectors = 4;
  static constexpr int accumulators = 8;
  static constexpr int decode_rows = 4;
};

constexpr Kernels<float> kernels = make_kernels<Tuned<float>>();
constexpr LayerKernels layers = make_layer_kernels<Tuned<float>>();

}  // namespace

constinit const Target scalar_target{
    .name = "scalar", .kernels = &kernels, .layers = &layers, .bfloat16_products = nullptr};
constinit const Kernels<double> float64_kernels = make_kernels<Tuned<double>>();

}  // namespace regard::cpu
