#include "cpu/prelude.h"

REGARD_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#include "cpu/int8_attention/table.h"
#include "cpu/integers/table.h"
#include "cpu/simd/neon_dot.h"
REGARD_END_TARGET

namespace regard::cpu {
namespace {

struct Tuned : simd::NeonDot<Tuned> {
  static constexpr int strip_vectors = 4;
  static constexpr int accumulators = 24;
  static constexpr int int8_fewest = 128;
  static constexpr int integer_rows = 6;
  static constexpr int integer_vectors = 4;
  static constexpr int few_vectors = 4;
};

constexpr auto rows = with_integer_rows<Tuned>(std::array{int8_attention_row<Tuned>()});

}  // namespace

constinit const Target neon_dot_target =
    make_integer_target<Tuned>("neon_dot", feature::neon_dot, rows);

}  // namespace regard::cpu
