#include "cpu/prelude.h"

#include "cpu/kernels/table.h"
#include "cpu/simd/neon.h"

namespace regard::cpu {
namespace {

// 6 × 4 accumulators, 4 loaded vectors and a broadcast take 29 of the 32 registers.
struct Tuned : simd::Neon<Tuned> {
  static constexpr int strip_vectors = 4;
  static constexpr int accumulators = 24;
  static constexpr int decode_rows = 8;
  static constexpr int integer_rows = 4;
  static constexpr int integer_vectors = 4;
  static constexpr int few_vectors = 4;
};

constexpr auto rows = with_integer_rows<Tuned>(make_float_rows<Tuned>(no_int8_attention));

}  // namespace

constinit const Target neon_target = make_target<Tuned>("neon", 0, rows);

}  // namespace regard::cpu
