// The gradients of sinks, slopes and w, which every row of a head adds to.
#pragma once

#include <algorithm>

#include "attention/backward/broadcast_sum.h"
#include "attention/differentials.h"
#include "attention/plan/plan.h"

namespace regard {

/// Each task sums its own rows. The tasks' sums are added at the end, in order.
class HeadSums {
 public:
  /// `width` is the number of values for each head.
  HeadSums(const Problem& problem, const Plan& plan, const std::optional<View>& target, Axes axes,
           int width, Arena& arena)
      : problem_(problem),
        plan_(plan),
        width_(width),
        total_(target, problem.batch, axes, infinity<double>, arena),
        parts_(arena.take<double>(target ? plan.tasks() * task_size() : 0)) {
    if (target && parts_ != nullptr) std::fill_n(parts_, plan.tasks() * task_size(), 0);
  }

  explicit operator bool() const { return bool{total_}; }

  /// The sums of one head of the block's group.
  double* part(const QueryBlock& block, int64_t head) const {
    return parts_ + block.task * task_size() + head % problem_.group() * width_;
  }

  void finish() const {
    if (!total_) return;
    total_.clear(serial_executor());
    for (int64_t task = 0; task < plan_.tasks(); ++task) {
      const QueryBlock block = plan_.block(task);
      if (block.count == 0) continue;
      const OutputSlice slice = total_.sums().slice(block.sequence.index, problem_.batch);
      for (int64_t member = 0; member < problem_.group(); ++member) {
        const int64_t head = block.kv_head() * problem_.group() + member;
        BroadcastSum::add(slice, slice.at(head), part(block, head), width_);
      }
    }
    total_.finish();
  }

 private:
  int64_t task_size() const { return problem_.group() * width_; }

  const Problem& problem_;
  const Plan& plan_;
  int width_;
  BroadcastSum total_;
  double* parts_;
};

}  // namespace regard
