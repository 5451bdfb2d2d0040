// In what portions workers claim a plan's tasks.
#pragma once

#include <new>

#include "attention/plan/plan.h"
#include "base/threads/parallel.h"

namespace regard {

/// The first claims each get a run of tasks that waits for no other, and the rest get one task.
/// Those runs are claimed a block early, so that their memory can be prefetched meanwhile.
class Schedule {
 public:
  /// Enough single tasks are left for the end that no worker idles there.
  Schedule(int64_t tasks, int64_t run_length, int workers)
      : tasks_(tasks),
        run_length_(run_length),
        runs_(std::max<int64_t>(tasks / run_length - (workers - 1) * (run_length > 1 ? 2 : 3), 0)) {
  }

  static Schedule one_by_one(int64_t tasks) {
    Schedule schedule(tasks, 1, 1);
    schedule.runs_ = 0;
    return schedule;
  }

  int64_t claims() const { return tasks_ - runs_ * (run_length_ - 1); }
  int64_t first_task(int64_t claim) const {
    return claim + std::min(claim, runs_) * (run_length_ - 1);
  }

  /// Calls `visit(block, next)` for each of the tasks that this worker claims. `next` may be null.
  template <class AnyPlan, class Visit>
  void for_each_block(const AnyPlan& plan, TaskQueue& queue, const Visit& visit) const {
    int64_t task = 0;
    int64_t end = 0;
    alignas(QueryBlock)
        std::byte slots[2][sizeof(QueryBlock)];  // A QueryBlock is too large to copy.
    const auto take = [&](int slot) -> const QueryBlock* {
      while (true) {
        if (task == end) {
          const std::optional<int64_t> claim = queue.claim();
          if (!claim) return nullptr;
          task = first_task(*claim);
          end = first_task(*claim + 1);
        }
        const QueryBlock* block = new (slots[slot]) QueryBlock(plan.block(task++));
        if (block->count > 0) return block;
      }
    };
    int slot = 0;
    for (const QueryBlock* block = take(slot); block != nullptr;) {
      slot = 1 - slot;
      const QueryBlock* next = task < end || queue.claimed() < runs_ ? take(slot) : nullptr;
      visit(*block, next);
      block = next != nullptr ? next : take(slot);
    }
  }

 private:
  static_assert(std::is_trivially_destructible_v<QueryBlock>);

  int64_t tasks_;
  int64_t run_length_;
  int64_t runs_;
};

}  // namespace regard
