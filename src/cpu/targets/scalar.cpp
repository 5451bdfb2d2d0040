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
  static constexpr int integer_rows = 2;
  static constexpr int integer_vectors = 2;
  static constexpr int few_vectors = 2;
};

constexpr auto rows = with_integer_rows<Tuned<float>>(make_float_rows<Tuned<float>>(
    no_int8_attention,
    ProductRow{&formats::float64, &formats::float64, &widening_products<Tuned<double>>}));

}  // namespace

constinit const Target scalar_target = make_target<Tuned<float>>(
    "scalar", 0, rows, exercise<Tuned<double>, FusedMultiplyAdd<Tuned<double>>>);
constinit const Kernels<double> float64_kernels = make_kernels<Tuned<double>>();

}  // namespace regard::cpu
