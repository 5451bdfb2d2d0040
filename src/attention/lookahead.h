// What to fetch into the cache while a tile is being computed.
//
// Packing a tile, or writing a strip, does nothing but wait for memory, and the products do nothing
// but compute. Fetching the next rows from inside the products overlaps the two.
#pragma once

#include "attention/classifier.h"
#include "attention/plan.h"

namespace regard {

class Lookahead {
 public:
  /// `next` is the block that this worker does afterwards, or null.
  Lookahead(const Problem& problem, const Classifier& classifier, const Block& block,
            const Block* next)
      : problem_(problem), classifier_(classifier), block_(block), next_(next) {}

  /// Picks the keys and values to fetch during the tile at `first_key`.
  void begin_tile(int64_t first_key, const KeyRange& reach);

  /// The rows to fetch while strip `index` works on that tile: its share of those keys and values,
  /// and at its last tile its outputs and the queries that will take its place.
  cpu::FetchQueue& during_strip(int index);

 private:
  void add(const std::byte* row, const cpu::RowFormat& format);
  template <class Byte>
  void add(const Strip& strip, const Slice<Byte>& slice, int width);

  const Problem& problem_;
  const Classifier& classifier_;
  const Block& block_;
  const Block* next_;

  int64_t first_key_ = 0;
  cpu::RowRun keys_{};
  cpu::RowRun values_{};
  int key_count_ = 0;
  cpu::FetchQueue queue_;
};

}  // namespace regard
