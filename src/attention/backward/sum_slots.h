// Float32 memory for the running sums of 16-bit gradients.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "attention/differentials.h"
#include "attention/plan/plan.h"
#include "base/scratch.h"

namespace regard {

/// A head that has several blocks borrows a slot, and is known by its first task. A head is either
/// in a worker's hands or next in the queue, so one more slot than there are workers is enough.
template <class Real>
class SumSlots {
 public:
  SumSlots(const Problem& problem, const Differentials& wanted, const Plan& plan, int workers,
           Arena& arena) {
    if (size_of(problem.k.first().dtype) != 2 || !plan.splits_heads() ||
        !(wanted.d_k || wanted.d_v))
      return;
    count_ =
        static_cast<int>(std::min<int64_t>(workers + 1, problem.sequences() * problem.kv_heads));
    size_ = problem.longest_key_len() * ((wanted.d_k ? cpu::packed_pitch(problem.head_dim) : 0) +
                                         (wanted.d_v ? cpu::packed_pitch(problem.value_dim) : 0));
    memory_ = arena.take<Real>(count_ * size_);
    owners_ = arena.take<std::atomic<int64_t>>(count_);
    if (owners_ != nullptr) std::uninitialized_fill_n(owners_, count_, nobody);
  }

  bool used() const { return count_ > 0; }

  Real* take(int64_t first_task) const {
    for (int slot = 0;; slot = (slot + 1) % count_) {
      int64_t expected = nobody;
      if (owners_[slot].compare_exchange_strong(expected, first_task))
        return memory_ + slot * size_;
    }
  }
  /// Null until the first task has taken a slot.
  Real* find(int64_t first_task) const {
    const int64_t slot = slot_of(first_task);
    return slot == count_ ? nullptr : memory_ + slot * size_;
  }
  void release(int64_t first_task) const { owners_[slot_of(first_task)] = nobody; }

 private:
  static constexpr int64_t nobody = -1;

  int64_t slot_of(int64_t first_task) const {
    return std::find(owners_, owners_ + count_, first_task) - owners_;
  }

  int count_ = 0;
  int64_t size_ = 0;
  Real* memory_ = nullptr;
  std::atomic<int64_t>* owners_ = nullptr;
};

}  // namespace regard
