// How a problem is cut into tasks.
#pragma once

#include <optional>

#include "attention/problem.h"
#include "base/parallel.h"

namespace regard {

constexpr int max_block_strips = 16;

/// A task: consecutive strips of one KV head, which share each tile of keys that is packed.
struct Block {
  Block(const Problem& problem, int64_t task, int64_t sequence_index)
      : sequence(problem, sequence_index), task(task) {}

  int64_t kv_head() const { return strips[0].kv_head; }

  Sequence sequence;
  int64_t task;
  int64_t siblings = 0;  // The blocks of this KV head, which are consecutive tasks.
  int64_t rank = 0;      // How many of them come before this one.
  int count = 0;         // May be 0 in a packed batch.
  Strip strips[max_block_strips];
};

class Plan {
 public:
  /// Blocks are as large as the L2 cache holds, given `row_bytes` for each row, but smaller where
  /// that would leave any of `workers` short of tasks.
  Plan(const Problem& problem, int lanes, int strip_rows, int64_t row_bytes, int workers);

  int block_strips() const { return block_strips_; }
  /// Whether any KV head has more than one block.
  bool splits_heads() const { return splits_heads_; }
  int64_t tasks() const { return blocks_before(problem_.sequences()) * problem_.kv_heads; }

  /// Neighbouring tasks read the same keys. Later queries come first, since under a causal mask
  /// they are the heaviest and the last tasks should be light.
  Block block(int64_t task) const;

  /// Calls `visit(block, next)` for each task that this worker claims. Where tasks are
  /// `independent` and plenty remain, it claims one ahead, so that its memory can be fetched early.
  /// Otherwise `next` is null.
  template <class Visit>
  void for_each_block(TaskQueue& queue, bool independent, const Visit& visit) const {
    std::optional<Block> slots[2];
    const auto claim = [&](std::optional<Block>& slot) {
      while (const std::optional<int64_t> task = queue.claim()) {
        slot = block(*task);
        if (slot->count > 0) return true;
      }
      return false;
    };
    bool ahead = false;
    for (int turn = 0; ahead || claim(slots[turn]); turn = 1 - turn) {
      ahead = independent && queue.has_plenty() && claim(slots[1 - turn]);
      visit(*slots[turn], ahead ? &*slots[1 - turn] : nullptr);
    }
  }

 private:
  /// The blocks of one KV head in all the sequences before this one.
  int64_t blocks_before(int64_t sequence) const;

  const Problem& problem_;
  int lanes_;
  int strip_rows_;
  int block_strips_;
  bool splits_heads_;
};

/// An upper estimate of the multiply-adds in the forward pass.
double forward_operations(const Problem& problem);

}  // namespace regard
