#include "cpu/prelude.h"

REGARD_BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")
#include "cpu/integers/table.h"
#include "cpu/simd/neon_i8mm.h"
REGARD_END_TARGET

namespace regard::cpu {
namespace {

struct Tuned : simd::NeonI8mm<Tuned> {
  static constexpr int integer_rows = 4;
  static constexpr int integer_vectors = 4;
  static constexpr int few_vectors = 4;
};

constexpr auto rows = with_integer_rows<Tuned>();

}  // namespace

constinit const Target neon_i8mm_target =
    make_integer_target<Tuned>("neon_i8mm", feature::neon_dot | feature::neon_i8mm, rows);

}  // namespace regard::cpu
