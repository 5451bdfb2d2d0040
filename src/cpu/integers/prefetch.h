// What an integer product prefetches, a few lines with each block of inputs.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

/// The next segment of four panels.
template <class Isa>
class SegmentPrefetcher {
 public:
  REGARD_INLINE SegmentPrefetcher(const IntegerProduct& product, bool wanted)
      : next_(reinterpret_cast<std::uintptr_t>(product.next)),
        end_(next_ + (wanted ? product.next_bytes : 0)),
        stride_(product.next_panel_stride) {}

  template <int Bytes>
  REGARD_INLINE void advance() {
    if (next_ >= end_) return;
    REGARD_UNROLL
    for (int line = 0; line < Bytes; line += cache_line) {
      REGARD_UNROLL
      for (int panel = 0; panel < widest_columns / panel_columns; ++panel) {
        prefetch_to_l2<Isa>(next_ + panel * stride_ + line);
      }
    }
    next_ += Bytes;
  }

  /// A short segment, or one with few rows, leaves some.
  REGARD_INLINE void finish() {
    while (next_ < end_) advance<cache_line>();
  }

 private:
  std::uintptr_t next_;
  std::uintptr_t end_;
  int64_t stride_;
};

/// For a tile of many rows: the next rows' activations and destinations. Each
/// turn takes one row.
template <class Isa, int Rows>
class RowPrefetcher {
 public:
  REGARD_INLINE RowPrefetcher(const IntegerProduct& product, int row)
      : product_(product), row_(row), end_(row + Rows) {}

  REGARD_INLINE void advance() {
    if (row_ == end_) return;
    constexpr int row_bytes = widest_columns * sizeof(float);
    lines<segment_elements + cache_line>(product_.a, (row_ + Rows) * sizeof(QuantisedSegment));
    const Destination& to = product_.destination;
    if (row_ + Rows < to.rows) {
      lines<row_bytes, false>(to.c, (row_ + Rows) * to.c_pitch * sizeof(float));
      if (to.addend != nullptr && to.addend != to.c) {
        lines<row_bytes, false>(to.addend, (row_ + Rows) * to.addend_pitch * sizeof(float));
      }
    }
    ++row_;
  }

  REGARD_INLINE void finish() {
    while (row_ < end_) advance();
  }

 private:
  template <int Bytes, bool Near = true>
  REGARD_INLINE static void lines(const void* base, int64_t offset) {
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(base) + offset;
    REGARD_UNROLL
    for (int line = 0; line < Bytes; line += cache_line) {
      Near ? prefetch_to_l1<Isa>(first + line) : prefetch_to_l2<Isa>(first + line);
    }
  }

  const IntegerProduct& product_;
  int row_;
  int end_;
};

}  // namespace regard::cpu
