// The gradients of one KV head's keys and values, as its blocks of queries add to them in turn.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "attention/differentials.h"
#include "attention/plan.h"
#include "base/scratch.h"
#include "cpu/target.h"

namespace regard {

/// 16-bit gradients cannot hold a running sum, so a head that has several blocks borrows float32
/// ones. A head is either in a worker's hands or next in the queue, so one more slot than there are
/// workers is enough.
template <class Real>
class SumSlots {
 public:
  SumSlots(const Problem& problem, const Plan& plan, int workers, Arena& arena) {
    if (size_of(problem.k.first().dtype) != 2 || !plan.splits_heads()) return;
    count_ =
        static_cast<int>(std::min<int64_t>(workers + 1, problem.sequences() * problem.kv_heads));
    size_ = problem.longest_key_len() *
            (cpu::packed_pitch(problem.head_dim) + cpu::packed_pitch(problem.value_dim));
    memory_ = arena.take<Real>(count_ * size_);
    owners_ = arena.take<std::atomic<int64_t>>(count_);
    if (owners_ != nullptr) std::uninitialized_fill_n(owners_, count_, nobody);
  }

  bool used() const { return count_ > 0; }

  /// A head is known by its first task.
  Real* take(int64_t head) const {
    for (int slot = 0;; slot = (slot + 1) % count_) {
      int64_t expected = nobody;
      if (owners_[slot].compare_exchange_strong(expected, head)) return memory_ + slot * size_;
    }
  }
  /// Null until the first task has taken a slot.
  Real* find(int64_t head) const {
    const int64_t slot = slot_of(head);
    return slot == count_ ? nullptr : memory_ + slot * size_;
  }
  void release(int64_t head) const { owners_[slot_of(head)] = nobody; }

 private:
  static constexpr int64_t nobody = -1;

  int64_t slot_of(int64_t head) const {
    return std::find(owners_, owners_ + count_, head) - owners_;
  }

  int count_ = 0;
  int64_t size_ = 0;
  Real* memory_ = nullptr;
  std::atomic<int64_t>* owners_ = nullptr;
};

/// One block's part. The head's first block sets every row, and the others add. The caller keeps
/// the turns.
template <class Real>
class KeySums {
 public:
  KeySums(const Problem& problem, const cpu::Kernels<Real>& kernels, const SumSlots<Real>& slots,
          const Block& block, const SequenceDifferentials& differentials)
      : kernels_(kernels),
        slots_(slots),
        block_(block),
        borrows_(slots.used() && block.siblings > 1) {
    const auto rows = [&](const OutputSlice& slice, int width) {
      return slice ? slice.run(block.kv_head(), 0, width)
                   : cpu::MutableRowRun{nullptr, 0, slice.format(width)};
    };
    outputs_[0] = rows(differentials.d_k, problem.head_dim);
    outputs_[1] = rows(differentials.d_v, problem.value_dim);
    if (!borrows_) std::copy_n(outputs_, 2, sums_);
    if (borrows_ && block.rank == 0) use(slots.take(head()));
  }

  /// The rows that `add` will touch at this tile. Their data is null if they are not known or
  /// wanted.
  cpu::MutableRowRun rows(int which, int64_t first_key) {
    if (borrows_ && slot_ == nullptr) use(slots_.find(head()));
    cpu::MutableRowRun run = sums_[which];
    if (run.data != nullptr) run.data = run.row(first_key);
    return run;
  }

  /// `tiles` are the packed gradients of the keys and of the values. The keys' lack the scale.
  void add(int64_t first_key, cpu::KeySpan span, Real* const (&tiles)[2], Real scale) {
    skip_to(first_key + span.begin);
    for (const int which : {0, 1}) {
      const cpu::MutableRowRun run = rows(which, first_key);
      if (run.data != nullptr) {
        kernels_.store_rows(tiles[which], span, which == 0 ? scale : 1, block_.rank > 0, run);
      }
    }
    written_ = first_key + span.end;
  }

  /// This block has nothing for the keys between its last tile and `key`.
  void skip_to(int64_t key) {
    key = std::min(key, block_.sequence.key_len);
    if (block_.rank > 0 || key <= written_) return;
    for (const cpu::MutableRowRun& run : sums_) {
      if (run.data != nullptr) clear_rows(run, written_, key);
    }
    written_ = key;
  }

  bool must_round() const { return borrows_ && block_.rank == block_.siblings - 1; }

  /// Writes borrowed sums to the caller's arrays, once all the head's blocks have added theirs.
  void round() {
    const cpu::KeySpan all{.begin = 0, .end = static_cast<int>(block_.sequence.key_len)};
    for (const int which : {0, 1}) {
      const auto* sums = reinterpret_cast<const Real*>(rows(which, 0).data);
      if (sums != nullptr) kernels_.store_rows(sums, all, 1, false, outputs_[which]);
    }
    slots_.release(head());
  }

 private:
  int64_t head() const { return block_.task - block_.rank; }

  void use(Real* slot) {
    slot_ = slot;
    for (int which = 0; which < 2 && slot != nullptr; ++which) {
      const int width = outputs_[which].format.width;
      const int64_t pitch = cpu::packed_pitch(width);
      if (outputs_[which].data != nullptr) {
        sums_[which] = {
            .data = reinterpret_cast<std::byte*>(slot),
            .row_stride = pitch * int64_t{sizeof(Real)},
            .format = {.dtype = DType::float32, .width = width, .column_stride = sizeof(Real)}};
      }
      slot += block_.sequence.key_len * pitch;
    }
  }

  const cpu::Kernels<Real>& kernels_;
  const SumSlots<Real>& slots_;
  const Block& block_;
  bool borrows_;
  Real* slot_ = nullptr;
  cpu::MutableRowRun outputs_[2]{};
  cpu::MutableRowRun sums_[2]{};
  int64_t written_ = 0;
};

}  // namespace regard
