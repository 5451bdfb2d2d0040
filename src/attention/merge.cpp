#include "regard/merge.h"

#include <algorithm>
#include <string>

#include "attention/problem.h"
#include "attention/softmax_state.h"
#include "base/errors.h"
#include "base/parallel.h"

namespace regard {
namespace {

constexpr int64_t task_rows = 256;

struct Merge {
  std::span<const ConstView> outputs;
  std::span<const ConstView> lses;
  const View& out;
  const View& lse;
  Dims rows = drop_last(out.shape(), 1);

  bool takes_states() const { return lse.rank() == out.rank(); }

  int64_t offset(const ConstView& view, int64_t row) const {
    return offset_of(row, rows, view.strides()) * size_of(view.dtype());
  }
  const std::byte* address(const ConstView& view, int64_t row) const {
    return static_cast<const std::byte*>(view.data()) + offset(view, row);
  }
  std::byte* address(const View& view, int64_t row) const {
    return static_cast<std::byte*>(view.data()) + offset(view, row);
  }
};

cpu::RowFormat row_format(const ConstView& view) {
  return {.dtype = view.dtype(),
          .width = static_cast<int>(view.shape()[-1]),
          .column_stride = view.strides()[-1] * size_of(view.dtype())};
}

void validate(const Merge& merge) {
  const Checker check("merge");
  if (merge.outputs.empty()) check.refuse("outputs has 0 parts, expected at least 1");
  if (merge.lses.size() != merge.outputs.size()) {
    check.refuse("lses has ", merge.lses.size(), " parts, expected ", merge.outputs.size(),
                 " like outputs");
  }
  const ConstView& first = merge.outputs[0];
  check.well_formed("outputs[0]", first);
  check.floating("outputs[0]", first);
  if (first.rank() == 0) check.refuse("outputs[0] has shape (), expected (..., head size)");
  check.in_range("the head size of outputs[0]", first.shape()[-1], 1, max_head_dim);

  const Dims rows = drop_last(first.shape(), 1);
  const Dims& lse_shape = merge.lses[0].shape();
  if (lse_shape != rows && lse_shape != concat(rows, {2})) {
    check.refuse("lses[0] has shape ", lse_shape, ", expected ", rows, " for log-sum-exps or ",
                 concat(rows, {2}), " for states");
  }
  for (std::size_t part = 0; part < merge.outputs.size(); ++part) {
    const std::string index = '[' + std::to_string(part) + ']';
    check.input("outputs" + index, merge.outputs[part], first.dtype(), first.shape());
    check.input("lses" + index, merge.lses[part], sum_type(first.dtype()), lse_shape);
  }
  check.output("out", merge.out, first.dtype(), first.shape());
  check.output("lse", merge.lse, sum_type(first.dtype()), lse_shape);
}

template <class Real>
SoftmaxState<Real> part_state(const Merge& merge, std::size_t part, int64_t row) {
  const ConstView& view = merge.lses[part];
  const std::byte* address = merge.address(view, row);
  if (merge.takes_states())
    return SoftmaxState<Real>::read_from(address, row_format(view).column_stride);
  // FlashAttention marks a row without keys with +inf.
  const Real lse = read<Real>(address);
  return std::isinf(lse) ? SoftmaxState<Real>{} : SoftmaxState<Real>::of_one(lse);
}

template <class Real>
void merge_row(const Merge& merge, const cpu::Kernels<Real>& kernels, int64_t row) {
  SoftmaxState<Real> total;
  for (std::size_t part = 0; part < merge.outputs.size(); ++part)
    total.merge(part_state<Real>(merge, part, row));

  Real sum[max_head_dim];
  std::fill_n(sum, round_up(merge.out.shape()[-1], kernels.lanes), 0);
  for (std::size_t part = 0; part < merge.outputs.size(); ++part) {
    const auto state = part_state<Real>(merge, part, row);
    if (state.sum == 0) continue;  // An empty part's output may hold anything.
    const ConstView& output = merge.outputs[part];
    kernels.add_row(merge.address(output, row), row_format(output),
                    state.share_of(total.max) / total.sum, sum);
  }
  kernels.store_row(sum, row_format(merge.out), merge.address(merge.out, row));
  if (merge.takes_states()) {
    total.write_to(merge.address(merge.lse, row), row_format(merge.lse).column_stride);
  } else {
    write(merge.address(merge.lse, row), total.lse());
  }
}

template <class Real>
void merge_rows(const Merge& merge, Executor& executor) {
  const auto kernels = cpu::kernels_for<Real>(merge.out.dtype(), merge.out.dtype());
  const int64_t rows = element_count(merge.rows);
  // Moving an element through memory costs about as much as 16 multiply-adds.
  const double operations =
      16.0 * static_cast<double>(element_count(merge.out.shape()) * std::ssize(merge.outputs));
  run_tasks(executor, workers_for(executor, operations), ceil_div(rows, task_rows),
            [&](int64_t task, int /*worker*/) {
              for (int64_t row = task * task_rows; row < std::min(rows, (task + 1) * task_rows);
                   ++row) {
                merge_row(merge, kernels, row);
              }
            });
}

}  // namespace

void merge(std::span<const ConstView> outputs, std::span<const ConstView> lses, const View& out,
           const View& lse, const MergeOptions& options) {
  const Merge job{.outputs = outputs, .lses = lses, .out = out, .lse = lse};
  validate(job);
  if (out.dtype() == DType::float64) {
    merge_rows<double>(job, executor_or_default(options.executor));
  } else {
    merge_rows<float>(job, executor_or_default(options.executor));
  }
}

}  // namespace regard
