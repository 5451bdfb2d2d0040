// While a decode kernel works on one segment of its rows, this prefetches that segment of the next
// kernel's. It asks for up to `Lines` cache lines at each step of the innermost loop: Zen 5 drops
// part of a burst of requests, and then reads a fifth slower.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

/// Addresses are integers, because a cursor may run past the rows' end.
template <class Isa, int Lines>
struct PrefetchCursor {
  std::uintptr_t address;
  std::uintptr_t stride;  // 0 if there is nothing to prefetch.
  std::uintptr_t end;

  REGARD_INLINE void step() {
    REGARD_UNROLL
    for (std::uintptr_t offset = 0; offset != Lines * cache_line; offset += cache_line) {
      if (offset >= stride) break;
      prefetch_to_l2<Isa>(address + offset);
      // Steps this wide outrun the memory, so each line is asked for again a little later.
      if (Lines >= 4) prefetch_to_l2<Isa>(address + offset - 8 * stride);
    }
    address += stride;
  }

  /// Once past the segment's last row, goes on with the next lines of its first.
  REGARD_INLINE void wrap() {
    if (address >= end) address += Lines * cache_line - segment_keys * stride;
  }
};

/// Adjacent rows are prefetched in the order of memory, and others a row at each step.
template <class Isa, int Lines>
class Prefetcher {
 public:
  /// A segment takes `passes` passes of `steps` steps.
  REGARD_INLINE Prefetcher(const RowSegments& coming, int passes, int steps)
      : segments_(coming.segments), passes_(passes) {
    if (coming.row_stride <= 0) return;
    constexpr unsigned step_bytes = Lines * cache_line;
    const auto bytes = static_cast<unsigned>(coming.format.bytes());
    if (coming.row_stride == bytes) {
      stride_ = std::min((segment_keys * bytes - 1) / (passes * steps) + 1, step_bytes);
      pass_bytes_ = steps * stride_;
    } else {
      stride_ = coming.row_stride;
      pass_bytes_ = std::max(steps / segment_keys, 1) * step_bytes;
      passes_ = static_cast<int>((bytes - 1) / pass_bytes_ + 1);
      span_ = segment_keys * stride_;
    }
  }

  REGARD_INLINE PrefetchCursor<Isa, Lines> begin_pass(unsigned segment, int pass) const {
    const auto first = reinterpret_cast<std::uintptr_t>(segments_[segment]);
    return {first + pass * pass_bytes_, first != 0 && pass < passes_ ? stride_ : 0, first + span_};
  }

 private:
  const std::byte* const* segments_;
  int passes_;  // That have something to prefetch.
  std::uintptr_t stride_ = 0;
  std::uintptr_t pass_bytes_ = 0;
  std::uintptr_t span_ = UINTPTR_MAX / 2;  // Where a cursor wraps.
};

}  // namespace regard::cpu
