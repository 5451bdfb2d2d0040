// Which keys a strip sees.
#pragma once

#include "attention/mask/block_table.h"
#include "attention/mask/dense_summary.h"
#include "attention/plan/plan.h"
#include "attention/problem.h"

namespace regard {

inline cpu::KeySpan within_tile(const KeyRange& range, int64_t first_key) {
  const auto cut = [&](int64_t key) {
    return static_cast<int>(std::clamp<int64_t>(key - first_key, 0, cpu::tile_keys));
  };
  return {.begin = cut(range.begin), .end = cut(range.end)};
}

inline cpu::KeySpan overlap(cpu::KeySpan first, cpu::KeySpan second) {
  return {.begin = std::max(first.begin, second.begin), .end = std::min(first.end, second.end)};
}

/// A tile is empty if `keys` is, full if neither flag is set, and otherwise partial.
struct TileClass {
  cpu::KeySpan keys;              // The others are hidden from the whole strip, and never scored.
  bool masked = false;            // Positions or the mask may hide some of `keys` from some rows.
  bool biased = false;            // The bias is not all zero.
  int diagonal = cpu::tile_keys;  // As in cpu::Tile.

  bool may_hide() const { return masked || biased; }
  template <class Real>
  cpu::ScoreTile<Real> tile(const Strip& strip, Real* data) const {
    return {.data = data,
            .keys = keys,
            .vectors = strip.vectors,
            .rows = strip.rows,
            .diagonal = diagonal};
  }
};

/// Tiles start at multiples of `tile_keys` whatever the strip, and a hidden key adds an exact 0 to
/// every sum. So a row's bits do not depend on how its tiles are classified or trimmed.
class Classifier {
 public:
  /// With an empty arena this only measures.
  Classifier(const Problem& problem, int strip_rows, Arena& arena);

  /// The keys that positions and lengths allow to any of these queries. It may be empty.
  KeyRange reach(const Sequence& sequence, int64_t first_query, int64_t last_query) const;
  KeyRange reach(const QueryBlock& block) const {
    const KeyRange all = reach(block.sequence, block.strips[0].first_query,
                               block.strips[block.count - 1].last_query);
    return {.begin = std::max(all.begin, block.keys.begin),
            .end = std::min(all.end, block.keys.end)};
  }

  /// The first key of the first tile from `key` on that a BlockMask does not hide from the strip.
  int64_t next_tile(const Sequence& sequence, const Strip& strip, int64_t key) const {
    return blocks_ ? next_visible_tile(sequence, strip, key) : key;
  }

  bool goes_by_position(const Sequence& sequence) const {
    return !blocks_ && !sequence.mask && !sequence.bias;
  }
  TileClass classify(const Sequence& sequence, const Strip& strip, int64_t first_key) const;

  /// For each row of the strip, the keys of a tile that positions, lengths and the masks allow.
  void visible_keys(const Sequence& sequence, const Strip& strip, int64_t first_key,
                    KeyBits* rows) const;

 private:
  template <class Visit>
  void for_each_block_row(const Sequence& sequence, const Strip& strip, const Visit& visit) const;
  int64_t next_visible_tile(const Sequence& sequence, const Strip& strip, int64_t key) const;
  Summary summarise_blocks(const Sequence& sequence, const Strip& strip, int64_t first_key) const;

  int64_t left_;
  int64_t right_;
  DenseSummary mask_;
  DenseSummary bias_;
  std::optional<BlockTable> blocks_;
};

}  // namespace regard
