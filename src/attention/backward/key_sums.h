// The gradients of one KV head's keys and values, as its blocks of queries add to them in turn.
#pragma once

#include <algorithm>
#include <optional>

#include "attention/backward/sum_slots.h"
#include "cpu/path.h"

namespace regard {

/// One block's part. The head's first block sets every row, and the others add. The caller keeps
/// the turns.
template <class Real>
class KeySums {
 public:
  KeySums(const Problem& problem, const cpu::TileKernels<Real>& kernels,
          const SumSlots<Real>& slots, const QueryBlock& block,
          const SequenceDifferentials& differentials)
      : kernels_(kernels),
        slots_(slots),
        block_(block),
        borrows_(slots.used() && block.siblings > 1),
        parts_{part_for(differentials.d_k, problem.head_dim, static_cast<Real>(problem.scale)),
               part_for(differentials.d_v, problem.value_dim, 1)} {
    if (borrows_ && block.rank == 0) use(slots.take(first_task()));
  }

  /// The sums from `first_key` on. Their data is null if they are not yet known, or not wanted.
  cpu::MutableRowRun rows(Side side, int64_t first_key) {
    if (borrows_ && slot_ == nullptr) use(slots_.find(first_task()));
    cpu::MutableRowRun run = part(side).sums;
    if (run.data != nullptr) run.data = run.row(first_key);
    return run;
  }

  /// Call before adding to a tile's keys `span`.
  void begin_tile(int64_t first_key, cpu::KeySpan span) {
    skip_to(first_key + span.begin);
    written_ = first_key + span.end;
  }

  /// The tile's sums, if a product can add to them where they lie.
  std::optional<cpu::SumTarget<Real>> target(Side side, int64_t first_key) {
    constexpr int64_t size = sizeof(Real);
    const auto [data, stride, format] = rows(side, first_key);
    const bool whole_vectors = size_of(format.dtype) == size && format.column_stride == size &&
                               format.width % kernels_.lanes == 0;
    if (!whole_vectors || reinterpret_cast<std::uintptr_t>(data) % size != 0) return std::nullopt;
    return {{reinterpret_cast<Real*>(data), stride / size, part(side).factor, block_.rank > 0}};
  }

  /// The other way to add: from packed rows, which for the keys lack the scale.
  void add(Side side, int64_t first_key, cpu::KeySpan span, const Real* packed) {
    kernels_.store_rows(packed, span, part(side).factor, block_.rank > 0, rows(side, first_key));
  }

  /// This block has nothing for the keys between its last tile and `key`.
  void skip_to(int64_t key) {
    key = std::min(key, block_.sequence.key_len);
    if (block_.rank > 0 || key <= written_) return;
    for (const Part& part : parts_) {
      if (part.sums.data != nullptr) clear_rows(part.sums, written_, key);
    }
    written_ = key;
  }

  bool must_round() const { return borrows_ && block_.rank == block_.siblings - 1; }

  /// Writes borrowed sums to the caller's arrays, once all the head's blocks have added theirs.
  void round() {
    const cpu::KeySpan all{.begin = 0, .end = static_cast<int>(block_.sequence.key_len)};
    for (const Side side : both_sides) {
      const auto* sums = reinterpret_cast<const Real*>(rows(side, 0).data);
      if (sums != nullptr) kernels_.store_rows(sums, all, 1, false, part(side).output);
    }
    slots_.release(first_task());
  }

 private:
  struct Part {
    cpu::MutableRowRun output;
    cpu::MutableRowRun sums;  // The output, unless they are borrowed.
    Real factor;
  };

  Part part_for(const OutputSlice& slice, int width, Real factor) const {
    const cpu::MutableRowRun none{nullptr, 0, slice.format(width)};
    const cpu::MutableRowRun output = slice ? slice.run(block_.kv_head(), 0, width) : none;
    return {.output = output, .sums = borrows_ ? none : output, .factor = factor};
  }
  const Part& part(Side side) const { return parts_[static_cast<int>(side)]; }
  int64_t first_task() const { return block_.task - block_.rank; }

  void use(Real* slot) {
    slot_ = slot;
    for (Part& part : parts_) {
      if (slot == nullptr || part.output.data == nullptr) continue;
      const int width = part.output.format.width;
      const int64_t pitch = cpu::packed_pitch(width);
      part.sums = {
          .data = reinterpret_cast<std::byte*>(slot),
          .row_stride = pitch * int64_t{sizeof(Real)},
          .format = {.dtype = DType::float32, .width = width, .column_stride = sizeof(Real)}};
      slot += block_.sequence.key_len * pitch;
    }
  }

  const cpu::TileKernels<Real>& kernels_;
  const SumSlots<Real>& slots_;
  const QueryBlock& block_;
  bool borrows_;
  Part parts_[2];
  Real* slot_ = nullptr;
  int64_t written_ = 0;
};

}  // namespace regard
