#include "attention/tile/lookahead.h"

#include <algorithm>

namespace regard {

Lookahead::NextTile Lookahead::tile_from(const QueryBlock& block, const QueryBlock* next,
                                         KeyRange keys) const {
  const QueryBlock* owner = &block;
  KeyRange coming = keys;
  if (coming.begin >= coming.end && next != nullptr) {
    owner = next;
    coming = classifier_.reach(*next);
    coming.begin = classifier_.next_tile(next->sequence, next->strips[0], coming.first_tile());
  }
  const int64_t first = coming.first_tile();
  const auto count = static_cast<int>(std::clamp<int64_t>(coming.end - first, 0, cpu::tile_keys));
  return {.block = owner, .first_key = first, .keys = {.begin = 0, .end = count}};
}

cpu::RowSegments Lookahead::next_keys(const QueryBlock& block, const QueryBlock* next,
                                      const TileWalk& walk, int index) const {
  const bool last = index + 1 == block.count;
  const NextTile tile =
      tile_from(block, next, last ? walk.rest() : KeyRange{walk.first_key, walk.rest().end});
  return tile.block->sequence.k.segments(tile.block->strips[last ? 0 : index + 1].kv_head,
                                         tile.first_key, tile.keys);
}

void Lookahead::begin_tile(const QueryBlock& block, const QueryBlock* next, const TileWalk& walk) {
  following_ = walk.rest().begin;
  strips_ = walk.active;
  strips_done_ = 0;
  run_count_ = 0;
  const int64_t left = walk.rest().end - following_;
  coming_[0] = tile_from(block, next, walk.rest());
  coming_[1] = left > 0 && left < short_tile ? tile_from(block, next, {}) : NextTile{};
}

void Lookahead::add(const cpu::RowRun& run, cpu::KeySpan span) {
  runs_[run_count_++] = {.rows = {run.row(span.begin), run.row_stride, run.format},
                         .count = span.size()};
}

bool Lookahead::begin_strip(const QueryBlock& block, int index) {
  queue_.count = 0;
  const auto share = [&](int rows) {
    return cpu::KeySpan{rows * strips_done_ / strips_, rows * (strips_done_ + 1) / strips_};
  };
  for (const NextTile& tile : coming_) {
    if (tile.keys.empty()) continue;
    for (const KeyRows* source : {&tile.block->sequence.k, &tile.block->sequence.v}) {
      source->for_each_run(
          tile.block->kv_head(), tile.first_key, share(tile.keys.end),
          [&](const cpu::RowRun& run, cpu::KeySpan keys) { queue_.add(run, 0, keys.size()); });
    }
  }
  for (const Run& run : std::span(runs_, run_count_)) {
    const cpu::KeySpan rows = share(run.count);
    queue_.add(run.rows, rows.begin, rows.end);
  }
  ++strips_done_;
  queue_.prefetched = 0;
  const Strip& strip = block.strips[index];
  return classifier_.reach(block.sequence, strip.first_query, strip.last_query).end <
         following_ + short_tile;
}

}  // namespace regard
