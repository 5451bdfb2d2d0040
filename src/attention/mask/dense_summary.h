// What a dense mask or bias holds under one strip and one tile.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "base/scratch.h"

namespace regard {

/// Bit j stands for key j of a tile.
using KeyBits = std::uint64_t;

/// Keys [begin, end), cut to the tile.
KeyBits key_bits(int64_t begin, int64_t end);

/// The keys that `count` elements of a boolean mask keep.
KeyBits kept_keys(const std::byte* row, int64_t stride, int count);

struct Summary {
  cpu::KeySpan keys;  // All others are hidden from every row.
  bool neutral;       // Within `keys` a mask is all true, or a bias all zero.
};

/// Of a mask, from the keys that any row sees and those that all do.
Summary summary_of(KeyBits any, KeyBits all);

/// Scans a tile when it is first needed, just before its use. Where heads, sequences or queries
/// share the array, the result is remembered for the others.
class DenseSummary {
 public:
  /// `array` may be absent. With an empty arena this only measures.
  DenseSummary(const Problem& problem, const Input& array, int strip_rows, Arena& arena);

  /// `slice` is the array's part for `sequence`.
  Summary summary(const Sequence& sequence, const InputSlice& slice, const Strip& strip,
                  int64_t first_key) const;

 private:
  Dims batch_;
  Dims batch_strides_;  // Of the memo, like the next two.
  int64_t head_stride_ = 0;
  int64_t strip_stride_ = 0;
  std::uint16_t* memo_ = nullptr;
};

}  // namespace regard
