// Builds a BlockMask a row at a time, and stores each pattern once.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "attention/mask/block_table.h"
#include "base/errors.h"

namespace regard {

class BlockBuilder {
 public:
  using Pattern = std::array<KeyBits, BlockTable::side>;

  /// 64 queries, or the fewer that are left.
  struct Place {
    int64_t sequence;
    int64_t head;
    int64_t first_query;
    int queries;
  };

  /// Refuses a shape (B, H, Lq, Lk) past the limits.
  BlockBuilder(const Checker& check, const Dims& shape);

  int64_t tiles() const { return ceil_div(shape_[3], BlockTable::side); }

  /// Calls `fill(place)` for each row, which adds its tiles in order.
  template <class Fill>
  BlockMask build(const Fill& fill) {
    for (int64_t matrix = 0; shape_[2] > 0 && matrix < shape_[0] * shape_[1]; ++matrix) {
      for (int64_t query = 0; query < shape_[2]; query += BlockTable::side) {
        queries_ = static_cast<int>(std::min<int64_t>(BlockTable::side, shape_[2] - query));
        fill(Place{matrix / shape_[1], matrix % shape_[1], query, queries_});
        starts_.push_back(std::ssize(runs_));
      }
    }
    return finish();
  }

  void add_full(int64_t begin, int64_t end) { add_run({begin, end, BlockTable::full}); }
  /// Bits past the last query or key are ignored.
  void add(int64_t begin, int64_t end, Pattern pattern);
  /// One tile, from `bits(query)` for each query of the row.
  template <class Bits>
  void add_tile(const Place& place, int64_t tile, const Bits& bits) {
    Pattern pattern{};
    for (int index = 0; index < place.queries; ++index)
      pattern[index] = bits(place.first_query + index);
    add(tile, tile + 1, pattern);
  }

 private:
  void add_run(const BlockTable::Run& run);
  BlockMask finish() const;

  Dims shape_;
  int queries_ = 0;  // In this row.
  std::vector<int64_t> starts_{0};
  std::vector<BlockTable::Run> runs_;
  std::map<Pattern, int64_t> patterns_;
};

}  // namespace regard
