// The kernels that run a score program: see attention/program/program.h.
#pragma once

#include <string_view>

#include "cpu/tiles.h"

namespace regard::cpu {

/// On the operands a, b and c. True is 1 and false is 0. Integers are Reals, and exact.
enum class Operation : std::uint8_t {
  // One operand.
  copy,  // It passes no gradient.
  abs,
  floor,
  to_float32,
  exp,
  tanh,
  sqrt,
  exp2,
  expm1,
  log,
  log2,
  log10,
  log1p,
  sin,
  cos,
  erf,
  // Two.
  add,
  subtract,
  multiply,
  divide,
  minimum,
  maximum,
  less,
  less_equal,
  equal,
  power,
  fmod,
  bit_and,
  chain,  // a · b, but 0 where a is, whatever b holds.
  /// An offset into a table, held as the bits of an integer: a's, moved along an axis by index b.
  offset,
  // Three.
  select,  // a ? b : c
  // These are not kernels.
  constant,
  score,
  batch,
  head,
  query,
  key,
  distance,  // query - key
  look_up,   // A table's entry at offset a.
  spread,    // a, in a larger domain.
  reduce,    // a, summed into a smaller domain.
  scatter,   // Adds b to a table's gradient at offset a.
};

constexpr std::string_view operation_names[] = {
    "copy",  "abs",      "floor",    "to_float32", "exp",     "tanh",     "sqrt",   "exp2",
    "expm1", "log",      "log2",     "log10",      "log1p",   "sin",      "cos",    "erf",
    "add",   "subtract", "multiply", "divide",     "minimum", "maximum",  "less",   "less_equal",
    "equal", "power",    "fmod",     "bit_and",    "chain",   "offset",   "select", "constant",
    "score", "batch",    "head",     "query",      "key",     "distance", "look_up"};
static_assert(std::size(operation_names) == static_cast<std::size_t>(Operation::spread));

/// Tables have fewer entries than this. An index out of range gives an offset of at least this.
constexpr int64_t bad_offset = int64_t{1} << 31;

/// One operation on `keys` rows of `width` elements. The rows of `out` lie as those of a tile.
template <class Real>
struct Pass {
  struct Operand {
    const Real* data = nullptr;
    std::ptrdiff_t key_stride = 0;
  };

  Operation operation;
  Real* out;
  Operand operands[3];
  int keys;
  int width;
  int64_t size = 0;  // Of an offset's axis.
  int64_t stride = 0;
};

template <class Real>
struct ProgramKernels {
  /// It may read and write whole vectors.
  void (*apply)(const Pass<Real>& pass);
  /// Sets bit j of each lane's word to whether the tile is true at key j.
  void (*collect_bits)(const ScoreTile<Real>& tile, std::uint64_t* words);
};

}  // namespace regard::cpu
