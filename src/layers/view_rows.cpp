#include "layers/view_rows.h"

#include "attention/operand.h"
#include "base/limits.h"

namespace regard::layers {
namespace {

/// If the view is aligned float32 with contiguous rows at equal distances.
std::optional<Matrix> in_place(const ConstView& view) {
  const Dims& shape = view.shape();
  if (view.dtype() != DType::float32 || (shape[-1] > 1 && view.strides()[-1] != 1) ||
      reinterpret_cast<std::uintptr_t>(view.data()) % sizeof(float) != 0 ||
      element_count(shape) == 0) {
    return std::nullopt;
  }
  Matrix matrix{static_cast<float*>(const_cast<void*>(view.data())), 1, shape[-1], shape[-1]};
  for (int axis = view.rank() - 2; axis >= 0; matrix.rows *= shape[axis--]) {
    if (shape[axis] == 1) continue;
    if (matrix.rows == 1) matrix.pitch = view.strides()[axis];
    if (view.strides()[axis] != matrix.rows * matrix.pitch) return std::nullopt;
  }
  return matrix;
}

}  // namespace

void check_rows(const Checker& check, Checker::Name name, const ConstView& view, int64_t width) {
  check.well_formed(name, view);
  check.floating(name, view);
  if (view.rank() == 0 || view.shape()[-1] != width) {
    check.refuse(name, " has shape ", view.shape(), ", expected (..., ", width, ")");
  }
  check.in_range("the number of rows", element_count(drop_last(view.shape(), 1)), 0, max_rows);
}

void check_result(const Checker& check, Checker::Name name, const View& view, const Dims& shape) {
  check.output(name, view, view.dtype(), shape);
  check.floating(name, view);
}

Matrix copy_rows(Pass& pass, const ConstView& view) {
  const Dims axes = drop_last(view.shape(), 1);
  const Matrix copy = pass.keep(element_count(axes), view.shape()[-1]);
  const auto load_row = cpu::active_path().base().kernels->load_row;
  const cpu::RowLayout format = row_format(view);
  pass.each_row(
      copy, 1, [&](int64_t row) { load_row(row_address(view, axes, row), format, copy.row(row)); });
  return copy;
}

Integers copy_integers(Pass& pass, const ConstView& view) {
  const std::span<int64_t> copy = pass.keep_integers(element_count(view.shape()));
  for (int64_t index = 0; index < std::ssize(copy); ++index) {
    copy[index] = read_integer(row_address(view, view.shape(), index), view.dtype());
  }
  return copy;
}

ConstMatrix read_rows(Pass& pass, const ConstView& view) {
  const std::optional<Matrix> own = in_place(view);
  return own ? *own : copy_rows(pass, view);
}

ResultRows::ResultRows(Pass& pass, const View& view) : view_(view) {
  const std::optional<Matrix> own = in_place(view);
  matrix_ =
      own ? *own : pass.temporary(element_count(drop_last(view.shape(), 1)), view.shape()[-1]);
}

void ResultRows::finish(const Pass& pass) const {
  if (matrix_.data == view_.data()) return;
  const Dims axes = drop_last(view_.shape(), 1);
  const auto store_rows = cpu::active_path().base().kernels->store_rows;
  const cpu::RowLayout format = row_format(view_);
  pass.each_row(matrix_, 1, [&](int64_t row) {
    store_rows(matrix_.row(row), {.begin = 0, .end = 1}, 1, false,
               {row_address(view_, axes, row), 0, format});
  });
}

}  // namespace regard::layers
