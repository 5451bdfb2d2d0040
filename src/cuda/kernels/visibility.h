// Which keys a query sees, and the walk that leaves out what none of a block's rows see.
#pragma once

#include "cuda/kernels/sequence.h"

namespace regard::cuda {

/// Both ends are included.
struct Range {
  int first;
  int last;
};

struct Visibility {
  const Job& job;
  const Sequence& sequence;

  /// The keys that the window and the lengths leave a query.
  REGARD_DEVICE int begin(int query) const {
    return clamped(int64_t{here(query)} + sequence.query_offset - job.left);
  }
  REGARD_DEVICE int end(int query) const {
    return clamped(int64_t{here(query)} + sequence.query_offset + job.right + 1);
  }

  /// A bit for each key of a tile.
  REGARD_DEVICE uint64_t keys(int head, int query, int tile) const {
    const auto below = [&](int key) {
      const int count = key - tile * tile_keys;
      return count >= tile_keys ? ~uint64_t{0} : (uint64_t{1} << most(count, 0)) - 1;
    };
    uint64_t bits = below(end(query)) & ~below(begin(query));
    if (job.mask.words) bits &= *job.mask.words.at<uint64_t>(index(), head, query, tile);
    if (job.bias.words) bits &= *job.bias.words.at<uint64_t>(index(), head, query, tile);
    if (job.blocks.starts) {
      const int64_t pattern = pattern_of(head, query / 64, tile);
      bits &= pattern < 0 ? 0 : job.blocks.patterns[pattern * 64 + query % 64];
    }
    return bits;
  }

  /// For `count` keys within one tile. It may say `some` where the truth is `none` or `all`.
  REGARD_DEVICE Seen seen(Range heads, Range queries, int first_key, int count) const {
    if (end(queries.last) <= first_key || begin(queries.first) - count >= first_key)
      return Seen::none;
    const bool whole = begin(queries.last) <= first_key && end(queries.first) - count >= first_key;
    if (!job.mask.words && !job.bias.words && !job.blocks.starts)
      return whole ? Seen::all : Seen::some;
    if ((job.mask.words.head_stride | job.bias.words.head_stride | job.blocks.starts.head_stride) ==
        0) {
      heads.last = heads.first;
    }
    bool any = false;
    bool all = whole;
    REGARD_ROLLED
    for (int head = heads.first; head <= heads.last; ++head) {
      REGARD_ROLLED
      for (int rows = queries.first / 64; rows <= queries.last / 64; ++rows) {
        const Seen own = seen_in_square(head, rows, first_key / tile_keys);
        any = any || own != Seen::none;
        all = all && own == Seen::all;
      }
    }
    return all ? Seen::all : any ? Seen::some : Seen::none;
  }

 private:
  REGARD_DEVICE int index() const { return here(sequence.index); }
  REGARD_DEVICE int clamped(int64_t key) const {
    return static_cast<int>(least<int64_t>(most<int64_t>(key, 0), sequence.key_limit));
  }

  REGARD_DEVICE Seen seen_in_square(int head, int rows, int tile) const {
    Seen seen = Seen::all;
    if (job.mask.words) seen = *job.mask.summaries.at<Seen>(index(), head, rows, tile);
    if (job.bias.words) seen = least(seen, *job.bias.summaries.at<Seen>(index(), head, rows, tile));
    if (!job.blocks.starts) return seen;
    const int64_t pattern = pattern_of(head, rows, tile);
    return least(seen, pattern < 0 ? Seen::none : pattern > 0 ? Seen::some : Seen::all);
  }

  /// As in attention/mask/block_table.h: a run is its first tile, its end and its pattern.
  REGARD_DEVICE int64_t pattern_of(int head, int rows, int tile) const {
    const int64_t* starts = job.blocks.starts.at<int64_t>(index(), head, rows);
    const int64_t* runs = job.blocks.runs + 3 * starts[0];
    int low = 0;
    for (auto high = static_cast<int>(starts[1] - starts[0]); low < high;) {
      const int middle = (low + high) / 2;
      if (runs[3 * middle + 1] <= tile) {
        low = middle + 1;
      } else if (runs[3 * middle] > tile) {
        high = middle;
      } else {
        return runs[3 * middle + 2];
      }
    }
    return -1;
  }
};

struct Step {
  int index;  // -1 after the last.
  bool partial;

  REGARD_DEVICE explicit operator bool() const { return index >= 0; }
};

/// Goes through the steps from `begin` to `end` that are not empty. Each lane classifies one of the
/// next 32, and each warp does so for itself, which takes no barrier.
class Walk {
 public:
  REGARD_DEVICE Walk(int begin, int end) : first_(begin - 32), end_(end) {}

  template <class Classify>
  REGARD_DEVICE Step next(const Classify& classify) {
    while (left_ == 0) {
      if (first_ + 32 >= end_) return {-1, false};
      first_ += 32;
      const int own = first_ + (here(thread_index()) & 31);
      const Seen seen = own < end_ ? classify(own) : Seen::none;
      left_ = ballot(seen != Seen::none);
      partial_ = ballot(seen == Seen::some);
    }
    const int bit = lowest_bit(left_);
    left_ &= left_ - 1;
    return {first_ + bit, (partial_ >> bit & 1) != 0};
  }

 private:
  int first_;
  int end_;
  uint32_t left_ = 0;
  uint32_t partial_ = 0;
};

/// The steps of `size` that reach up to `end`.
REGARD_DEVICE int steps_to(int end, int size) {
  return static_cast<int>((static_cast<uint32_t>(end) + size - 1) / size);
}

}  // namespace regard::cuda
