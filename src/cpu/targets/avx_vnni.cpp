#include "cpu/prelude.h"

REGARD_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "cpu/int8_attention/table.h"
#include "cpu/integers/table.h"
#include "cpu/simd/avx_vnni.h"
REGARD_END_TARGET

namespace regard::cpu {
namespace {

struct Tuned : simd::AvxVnni<Tuned> {
  static constexpr int strip_vectors = 3;
  static constexpr int accumulators = 12;
  static constexpr int int8_fewest = 128;
  static constexpr int integer_rows = 6;
  static constexpr int integer_vectors = 2;
  static constexpr int few_vectors = 4;
};

constexpr auto rows = with_integer_rows<Tuned>(std::array{int8_attention_row<Tuned>()});

}  // namespace

constinit const Target avx_vnni_target =
    make_integer_target<Tuned>("avx_vnni", feature::avx2 | feature::avx_vnni, rows);

}  // namespace regard::cpu
