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
  static constexpr int integer_rows = 4;
  static constexpr int integer_vectors = 4;
  static constexpr int few_vectors = 4;
};

// Without VNNI, attention in int8 is within 10% of float32.
constexpr auto rows = with_integer_rows<Tuned>(make_float_rows<Tuned>(no_int8_attention));

}  // namespace

constinit const Target avx512_target =
    make_target<Tuned>("avx512", feature::avx2 | feature::avx512, rows);

}  // namespace regard::cpu
