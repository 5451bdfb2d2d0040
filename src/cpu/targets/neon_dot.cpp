#include "cpu/prelude.h"

REGARD_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#include "cpu/integers/table.h"
#include "cpu/simd/neon_dot.h"
REGARD_END_TARGET

namespace regard::cpu {
namespace {

struct Tuned : simd::NeonDot<Tuned> {
  static constexpr int integer_rows = 6;
  static constexpr int integer_vectors = 4;
  static constexpr int few_vectors = 4;
};

constexpr auto rows = with_integer_rows<Tuned>();

}  // namespace

constinit const Target neon_dot_target =
    make_integer_target<Tuned>("neon_dot", feature::neon_dot, rows);

}  // namespace regard::cpu
