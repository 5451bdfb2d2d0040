// The caller's arrays, addressed by sequence, head, row and column. Strides are in bytes, and 0
// along every axis that broadcasts.
#pragma once

#include <cstddef>

#include "base/elements.h"
#include "base/shapes.h"
#include "cpu/tiles.h"
#include "regard/view.h"

namespace regard {

/// One sequence's part of an array. An absent array is false.
template <class Byte>
struct Slice {
  Byte* data = nullptr;
  DType dtype = DType::float32;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  explicit operator bool() const { return data != nullptr; }

  Byte* at(int64_t head, int64_t row = 0, int64_t column = 0) const {
    return data + head * head_stride + row * row_stride + column * column_stride;
  }

  /// The element of a floating array with one for each head.
  template <class Real>
  Real real(int64_t head) const {
    return read_real<Real>(at(head), dtype);
  }

  cpu::RowLayout format(int width) const {
    return {.dtype = dtype, .width = width, .column_stride = column_stride};
  }

  /// A head's rows from `first_row` on.
  cpu::BasicRowRun<Byte> run(int64_t head, int64_t first_row, int width) const {
    return {.data = at(head, first_row), .row_stride = row_stride, .format = format(width)};
  }
};

/// Which of head, row and column follow an array's batch axes.
enum class Axes : std::uint8_t { none, head, head_row, head_row_column };

template <class Byte>
class Operand {
 public:
  Operand() = default;

  /// Aligns `view`, from its last axis, with the axes of `batch` followed by `axes`.
  template <class Void>
  Operand(const detail::BasicView<Void>& view, const Dims& batch, Axes axes)
      : batch_strides_(batch) {
    const int inner = static_cast<int>(axes);
    const auto stride = [&](int axis) -> int64_t {  // `axis` counts from the head axis
      const int from_end = axis - inner;
      if (from_end >= 0 || -from_end > view.rank() || view.shape()[from_end] <= 1) return 0;
      return view.strides()[from_end] * size_of(view.dtype());
    };
    first_ = {static_cast<Byte*>(view.data()), view.dtype(), stride(0), stride(1), stride(2)};
    for (int axis = -batch.size(); axis < 0; ++axis) batch_strides_[axis] = stride(axis);
  }

  explicit operator bool() const { return bool{first_}; }
  const Slice<Byte>& first() const { return first_; }
  const Dims& batch_strides() const { return batch_strides_; }

  /// The part of sequence number `index`, from row `first_row` on.
  Slice<Byte> slice(int64_t index, const Dims& batch, int64_t first_row = 0) const {
    Slice<Byte> slice = first_;
    if (slice) slice.data += offset_of(index, batch, batch_strides_) + first_row * slice.row_stride;
    return slice;
  }

  /// The element of an array with one integer for each sequence.
  int64_t integer(int64_t index, const Dims& batch) const {
    return read_integer(first_.data + offset_of(index, batch, batch_strides_), first_.dtype);
  }

 private:
  Slice<Byte> first_;
  Dims batch_strides_;
};

using Input = Operand<const std::byte>;
using Output = Operand<std::byte>;
using InputSlice = Slice<const std::byte>;
using OutputSlice = Slice<std::byte>;

/// The format of the rows along a view's last axis.
template <class Void>
cpu::RowLayout row_format(const detail::BasicView<Void>& view) {
  const int64_t width = view.shape()[-1];
  return {.dtype = view.dtype(),
          .width = static_cast<int>(width),
          .column_stride = (width > 1 ? view.strides()[-1] : 1) * size_of(view.dtype())};
}

/// The address of entry number `row` in a row-major walk over `rows`, the view's first axes.
template <class Void>
auto* row_address(const detail::BasicView<Void>& view, const Dims& rows, int64_t row) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(view.data()) +
         offset_of(row, rows, view.strides()) * size_of(view.dtype());
}

/// (..., D) as (..., 1, D).
template <class Void>
detail::BasicView<Void> as_one_row(const detail::BasicView<Void>& view) {
  return {view.data(), view.dtype(), concat(drop_last(view.shape(), 1), {1, view.shape()[-1]}),
          concat(drop_last(view.strides(), 1), {0, view.strides()[-1]})};
}

inline void clear_rows(const cpu::MutableRowRun& rows, int64_t begin, int64_t end) {
  const int64_t size = size_of(rows.format.dtype);
  const int64_t run = rows.format.column_stride == size ? rows.format.width : 1;
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t column = 0; column < rows.format.width; column += run) {
      std::memset(rows.row(row) + column * rows.format.column_stride, 0, run * size);
    }
  }
}

/// Rows [begin, end) of every head, unless the array is absent.
inline void clear_heads(const OutputSlice& slice, int64_t heads, int width, int64_t begin,
                        int64_t end) {
  if (!slice || begin >= end) return;
  for (int64_t head = 0; head < heads; ++head) clear_rows(slice.run(head, 0, width), begin, end);
}

}  // namespace regard
