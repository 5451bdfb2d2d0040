// While a decode kernel works on one group of its rows, this fetches that group of the next
// kernel's. It asks for `Lines` cache lines at each step of the innermost loop: Zen 5 drops part of
// a burst of requests, and then reads a fifth slower.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

/// Addresses are integers, because a cursor may run past the rows' end.
template <class Isa, int Lines>
struct FetchCursor {
  std::uintptr_t address = 0;
  std::uintptr_t stride = 0;       // 0 if there is nothing to fetch.
  std::uintptr_t to_previous = 0;  // From this group to the one before it.
  std::uintptr_t end = UINTPTR_MAX;

  REGARD_INLINE void step() {
    if (stride == 0) return;
    REGARD_UNROLL
    for (int line = 0; line < Lines; ++line) {
      __builtin_prefetch(std::bit_cast<const void*>(address + line * cache_line));
      // Steps this wide outrun the memory, so each line is asked for again one group later.
      if (Lines >= 4)
        __builtin_prefetch(std::bit_cast<const void*>(address + to_previous + line * cache_line));
    }
    address += stride;
  }

  /// Once past the group's last row, goes on with the next lines of its first.
  REGARD_INLINE void wrap() {
    if (address >= end) address += Lines * cache_line - group_keys * stride;
  }
};

/// Adjacent rows are fetched in the order of memory, and others a row at each step.
template <class Isa, int Lines>
class Fetcher {
 public:
  /// A group takes `passes` passes of `steps` steps.
  REGARD_INLINE Fetcher(const RowGroups& own, const RowGroups& coming, int passes, int steps)
      : own_(own),
        coming_(coming),
        bytes_(static_cast<int>(coming.format.bytes())),
        steps_(steps),
        stride_(std::min((group_keys * bytes_ + passes * steps - 1) / (passes * steps),
                         Lines * cache_line)) {}

  REGARD_INLINE FetchCursor<Isa, Lines> begin_pass(int group, int pass) const {
    const auto first = reinterpret_cast<std::uintptr_t>(coming_.groups[group]);
    if (first == 0) return {};
    const std::byte* previous = group > 0 ? coming_.groups[group - 1] : std::end(own_.groups)[-1];
    const std::uintptr_t back =
        previous == nullptr ? 0 : reinterpret_cast<std::uintptr_t>(previous) - first;
    if (coming_.row_stride == bytes_) {
      return {first + pass * steps_ * stride_, static_cast<std::uintptr_t>(stride_), back};
    }
    const int column = pass * steps_ / group_keys * Lines * cache_line;
    if (coming_.row_stride > 0 && column < bytes_) {
      const auto stride = static_cast<std::uintptr_t>(coming_.row_stride);
      return {first + column, stride, back, first + group_keys * stride};
    }
    return {};
  }

 private:
  const RowGroups& own_;
  const RowGroups& coming_;
  int bytes_;

  int steps_;
  int stride_;
};

}  // namespace regard::cpu
