#include "attention/mask/classifier.h"

#include <algorithm>

namespace regard {
Classifier::Classifier(const Problem& problem, int strip_rows, Arena& arena)
    : left_(problem.left),
      right_(problem.right),
      mask_(problem, problem.mask, strip_rows, arena),
      bias_(problem, problem.bias, strip_rows, arena) {
  if (problem.blocks) blocks_ = BlockMaskAccess::table(*problem.blocks);
}

/// Calls `visit(row, first query, last query)` for the table's rows that the strip has a part of.
template <class Visit>
void Classifier::for_each_block_row(const Sequence& sequence, const Strip& strip,
                                    const Visit& visit) const {
  for (int64_t member = 0; member < (blocks_->per_head() ? strip.group : 1); ++member) {
    for (int64_t first = strip.first_query, last = 0; first <= strip.last_query; first = last + 1) {
      last = std::min(first | (BlockTable::side - 1), strip.last_query);
      visit(blocks_->row(sequence.index, strip.kv_head * strip.group + member, first), first, last);
    }
  }
}

int64_t Classifier::next_visible_tile(const Sequence& sequence, const Strip& strip,
                                      int64_t key) const {
  const int64_t tile = key / cpu::tile_keys;
  int64_t nearest = max_length;
  for_each_block_row(sequence, strip, [&](const BlockTable::Row& row, int64_t, int64_t) {
    nearest = std::min(nearest, row.from(tile).begin);
  });
  return std::max(nearest, tile) * cpu::tile_keys;
}

Summary Classifier::summarise_blocks(const Sequence& sequence, const Strip& strip,
                                     int64_t first_key) const {
  KeyBits any = 0;
  KeyBits all = ~KeyBits{0};
  for_each_block_row(sequence, strip, [&](const BlockTable::Row& row, int64_t first, int64_t last) {
    const int64_t pattern = row.pattern_at(first_key / cpu::tile_keys);
    const bool uniform = pattern == BlockTable::full || pattern == BlockTable::empty;
    for (int64_t query = first; query <= (uniform ? first : last); ++query) {
      any |= blocks_->bits(pattern, query);
      all &= blocks_->bits(pattern, query);
    }
  });
  return summary_of(any, all);
}

KeyRange Classifier::reach(const Sequence& sequence, int64_t first_query,
                           int64_t last_query) const {
  return {.begin = std::max<int64_t>(first_query + sequence.query_offset - left_, 0),
          .end = std::min(last_query + sequence.query_offset + right_ + 1, sequence.key_limit)};
}

TileClass Classifier::classify(const Sequence& sequence, const Strip& strip,
                               int64_t first_key) const {
  TileClass tile{.keys =
                     within_tile(reach(sequence, strip.first_query, strip.last_query), first_key)};
  const auto apply = [&](const Summary& mask) {
    tile.keys = overlap(tile.keys, mask.keys);
    tile.masked = tile.masked || !mask.neutral;
  };
  if (blocks_ && !tile.keys.empty()) apply(summarise_blocks(sequence, strip, first_key));
  if (sequence.mask && !tile.keys.empty()) {
    apply(mask_.summary(sequence, sequence.mask, strip, first_key));
  }
  if (sequence.bias && !tile.keys.empty()) {
    const Summary bias = bias_.summary(sequence, sequence.bias, strip, first_key);
    tile.keys = overlap(tile.keys, bias.keys);
    tile.biased = !bias.neutral;
  }
  // With its ends swapped, `reach` gives the keys that every row sees.
  const cpu::KeySpan common =
      within_tile(reach(sequence, strip.last_query, strip.first_query), first_key);
  tile.masked = tile.masked || common.begin > tile.keys.begin || common.end < tile.keys.end;
  // With several heads in a strip, its positions are too close for a diagonal to matter.
  if (strip.group == 1 && common.end < tile.keys.end) {
    tile.diagonal =
        static_cast<int>(strip.first_query + sequence.query_offset + right_ + 1 - first_key);
  }
  return tile;
}

void Classifier::visible_keys(const Sequence& sequence, const Strip& strip, int64_t first_key,
                              KeyBits* rows) const {
  const auto count =
      static_cast<int>(std::min<int64_t>(cpu::tile_keys, sequence.key_len - first_key));
  const std::byte* mask_row = nullptr;
  KeyBits kept = ~KeyBits{0};
  strip.for_each_row([&](int lane, int64_t head, int64_t query) {
    if (sequence.mask && sequence.mask.at(head, query, first_key) != mask_row) {
      mask_row = sequence.mask.at(head, query, first_key);
      kept = kept_keys(mask_row, sequence.mask.column_stride, count);
    }
    const KeyRange range = reach(sequence, query, query);
    rows[lane] = kept & key_bits(range.begin - first_key, range.end - first_key);
  });
  if (!blocks_) return;
  int64_t pattern = BlockTable::empty;
  int64_t known = -1;  // The table's row that has this pattern.
  strip.for_each_row([&](int lane, int64_t head, int64_t query) {
    const int64_t row = query / BlockTable::side;
    if (std::exchange(known, row) != row || (blocks_->per_head() && strip.group > 1)) {
      pattern = blocks_->row(sequence.index, head, query).pattern_at(first_key / cpu::tile_keys);
    }
    rows[lane] &= blocks_->bits(pattern, query);
  });
}

}  // namespace regard
