// The tiles that a block sees, in the order of their keys.
#pragma once

#include "attention/mask/classifier.h"
#include "base/threads/interrupt.h"

namespace regard {

/// `for (TileWalk tile(classifier, block); tile.advance();)`. Tiles that a BlockMask hides cost
/// nothing, and others that are empty are passed over.
class TileWalk {
 public:
  TileWalk(const Classifier& classifier, const QueryBlock& block)
      : classifier_(classifier), block_(block), reach_(classifier.reach(block)) {
    for (int index = 0; index < block.count; ++index) {
      next_[index] = classifier.next_tile(block.sequence, block.strips[index], reach_.first_tile());
      following_ = std::min(following_, next_[index]);
    }
  }

  bool advance() {
    while (following_ < reach_.end && !Interrupt::poll()) {
      first_key = std::exchange(following_, max_length);
      needed = {.begin = cpu::tile_keys, .end = 0};
      active = 0;
      for (int index = 0; index < block_.count; ++index) classify(index);
      if (active > 0) return true;
    }
    return false;
  }

  /// The keys that are left, from the next tile that may not be empty. There may be none.
  KeyRange rest() const { return {.begin = following_, .end = reach_.end}; }

  int64_t first_key = 0;
  cpu::KeySpan needed;  // By any of the strips.
  int active = 0;       // The strips for which the tile is not empty.
  TileClass classes[max_block_strips];

 private:
  void classify(int index) {
    classes[index] = {};
    if (next_[index] == first_key) {
      const Strip& strip = block_.strips[index];
      // Decoding's heads differ only if a mask or a bias does.
      const bool alike =
          index > 0 && block_.decodes && classifier_.goes_by_position(block_.sequence);
      classes[index] = alike ? classes[0] : classifier_.classify(block_.sequence, strip, first_key);
      next_[index] = classifier_.next_tile(block_.sequence, strip, first_key + cpu::tile_keys);
    }
    following_ = std::min(following_, next_[index]);
    const cpu::KeySpan keys = classes[index].keys;
    if (keys.empty()) return;
    ++active;
    needed = {.begin = std::min(needed.begin, keys.begin), .end = std::max(needed.end, keys.end)};
  }

  const Classifier& classifier_;
  const QueryBlock& block_;
  KeyRange reach_;
  int64_t next_[max_block_strips];
  int64_t following_ = max_length;
};

}  // namespace regard
