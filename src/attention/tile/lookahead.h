// What to prefetch into the cache while a tile is being computed.
//
// Packing a tile, or writing a strip, does nothing but wait for memory, and the products do nothing
// but compute. Prefetching the next rows from inside the products overlaps the two.
#pragma once

#include "attention/tile/tile_walk.h"

namespace regard {

class Lookahead {
 public:
  explicit Lookahead(const Classifier& classifier) : classifier_(classifier) {}

  /// The keys that decoding reads after strip number `index` of this tile.
  cpu::RowSegments next_keys(const QueryBlock& block, const QueryBlock* next, const TileWalk& walk,
                             int index) const;

  /// During this tile, the next one's keys and values are prefetched. `next` is the block that this
  /// worker does afterwards, or null.
  void begin_tile(const QueryBlock& block, const QueryBlock* next, const TileWalk& walk);

  /// These rows are prefetched too.
  void add(const cpu::RowRun& run, cpu::KeySpan span);

  /// Fills the queue with this strip's share of the tile's rows. Returns whether the tile is the
  /// strip's last.
  bool begin_strip(const QueryBlock& block, int index);
  /// Queues a strip's rows as well.
  template <class Byte>
  void add(const Strip& strip, const Slice<Byte> slice, int width) {
    const auto queries = static_cast<int>(strip.last_query - strip.first_query + 1);
    // The few rows that a strip lacks at its ends are its neighbours'.
    const int64_t members =
        slice ? std::min<int64_t>(strip.group, 2 * cpu::max_strip_rows / queries) : 0;
    for (int64_t member = 0; member < members; ++member) {
      queue_.add({slice.at(strip.kv_head * strip.group + member, strip.first_query),
                  slice.row_stride, slice.format(width)},
                 0, queries);
    }
  }

  cpu::PrefetchQueue& queue() { return queue_; }

 private:
  /// A last tile with fewer keys is too short to prefetch in, so the one before does that.
  static constexpr int short_tile = cpu::tile_keys / 2;

  struct NextTile {
    const QueryBlock* block;
    int64_t first_key;
    cpu::KeySpan keys;  // Empty if none follows.
  };
  NextTile tile_from(const QueryBlock& block, const QueryBlock* next, KeyRange keys) const;

  struct Run {
    cpu::RowRun rows;
    int count;
  };

  const Classifier& classifier_;
  int64_t following_ = 0;
  int strips_ = 0;  // That share the tile's rows.
  int strips_done_ = 0;
  NextTile coming_[2]{};
  Run runs_[2]{};
  static_assert(cpu::PrefetchQueue::most_runs >= 2 * 2 + 2);
  int run_count_ = 0;
  cpu::PrefetchQueue queue_;
};

}  // namespace regard
