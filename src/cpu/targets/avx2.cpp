#include "cpu/prelude.h"

REGARD_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/int8_attention/table.h"
#include "cpu/kernels/table.h"
#include "cpu/simd/avx2.h"
REGARD_END_TARGET

namespace regard::cpu {
namespace {

// 4 × 3 accumulators, 3 loaded vectors and a broadcast fill the 16 registers. It needs fewer loads
// than 6 × 2, and 4 divides tiles and the usual head sizes.
struct Tuned : simd::Avx2<Tuned> {
  static constexpr int strip_vectors = 3;
  static constexpr int accumulators = 12;
  static constexpr int decode_rows = 12;
  static constexpr int int8_fewest = 192;
  static constexpr int integer_rows = 4;
  static constexpr int integer_vectors = 2;
  static constexpr int few_vectors = 2;
};

constexpr auto rows = with_integer_rows<Tuned>(make_float_rows<Tuned>(int8_attention_row<Tuned>()));

}  // namespace

constinit const Target avx2_target = make_target<Tuned>("avx2", feature::avx2, rows);

}  // namespace regard::cpu
