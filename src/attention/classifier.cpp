#include "attention/classifier.h"

#include <algorithm>

namespace regard {
namespace {

cpu::KeySpan within_tile(const KeyRange& range, int64_t first_key) {
  const auto cut = [&](int64_t key) {
    return static_cast<int>(std::clamp<int64_t>(key - first_key, 0, cpu::tile_keys));
  };
  return {.begin = cut(range.begin), .end = cut(range.end)};
}

cpu::KeySpan overlap(cpu::KeySpan first, cpu::KeySpan second) {
  return {.begin = std::max(first.begin, second.begin), .end = std::min(first.end, second.end)};
}

}  // namespace

Classifier::Classifier(const Problem& problem, int strip_rows, Arena& arena)
    : left_(problem.left),
      right_(problem.right),
      mask_(problem, problem.mask, strip_rows, arena),
      bias_(problem, problem.bias, strip_rows, arena) {}

KeyRange Classifier::reach(const Sequence& sequence, int64_t first_query,
                           int64_t last_query) const {
  return {.begin = std::max<int64_t>(first_query + sequence.query_offset - left_, 0),
          .end = std::min(last_query + sequence.query_offset + right_ + 1, sequence.key_limit)};
}

TileClass Classifier::classify(const Sequence& sequence, const Strip& strip,
                               int64_t first_key) const {
  TileClass tile{.keys =
                     within_tile(reach(sequence, strip.first_query, strip.last_query), first_key)};
  if (sequence.mask && !tile.keys.empty()) {
    const Summary mask = mask_.summary(sequence, sequence.mask, strip, first_key);
    tile.keys = overlap(tile.keys, mask.keys);
    tile.masked = !mask.neutral;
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
  return tile;
}

cpu::KeySpan Classifier::classify(const Block& block, int64_t first_key, TileClass* tiles) const {
  cpu::KeySpan needed{.begin = cpu::tile_keys, .end = 0};
  for (int index = 0; index < block.count; ++index) {
    tiles[index] = classify(block.sequence, block.strips[index], first_key);
    const cpu::KeySpan keys = tiles[index].keys;
    if (!keys.empty()) {
      needed = {.begin = std::min(needed.begin, keys.begin), .end = std::max(needed.end, keys.end)};
    }
  }
  return needed;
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
}

}  // namespace regard
