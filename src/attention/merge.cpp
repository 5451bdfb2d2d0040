#include "regard/merge.h"

#include <algorithm>
#include <string>

#include "attention/accelerator.h"
#include "attention/merge.h"
#include "attention/problem.h"
#include "attention/softmax_state.h"
#include "base/errors.h"
#include "base/threads/parallel.h"
#include "cpu/path.h"

namespace regard {
namespace {

std::string indexed(const char* name, std::size_t part) {
  return std::string(name).append("[").append(std::to_string(part)).append("]");
}

/// The checked inputs of a merge.
class Parts {
 public:
  Parts(const Checker& check, std::span<const ConstView> outputs, std::span<const ConstView> lses)
      : outputs(outputs), lses(lses), check_(check) {
    if (outputs.empty()) check.refuse("outputs has 0 parts, expected at least 1");
    if (lses.size() != outputs.size()) {
      check.refuse("lses has ", lses.size(), " parts, expected ", outputs.size(), " like outputs");
    }
    const ConstView& first = outputs[0];
    check.well_formed("outputs[0]", first);
    check.floating("outputs[0]", first);
    if (first.rank() == 0) check.refuse("outputs[0] has shape (), expected (..., head size)");
    check.in_range("the head size of outputs[0]", first.shape()[-1], 1, max_head_dim);
    rows = drop_last(first.shape(), 1);
    if (lses[0].shape() != rows && lses[0].shape() != concat(rows, {2})) {
      check.refuse("lses[0] has shape ", lses[0].shape(), ", expected ", rows,
                   " for log-sum-exps or ", concat(rows, {2}), " for states");
    }
    for (std::size_t part = 0; part < outputs.size(); ++part) {
      check_like(indexed("outputs", part), outputs[part], indexed("lses", part), lses[part]);
    }
  }

  /// Checks an output and a log-sum-exp against the parts'. Those that are Views must be writable.
  template <class AnyView>
  void check_like(Checker::Name out_name, const AnyView& out, Checker::Name lse_name,
                  const AnyView& lse) const {
    const auto check = std::is_same_v<AnyView, View> ? &Checker::output : &Checker::input;
    (check_.*check)(out_name, out, dtype(), outputs[0].shape());
    (check_.*check)(lse_name, lse, sum_type(dtype()), lses[0].shape());
  }

  DType dtype() const { return outputs[0].dtype(); }
  bool are_states() const { return lses[0].rank() > rows.size(); }

  template <class Real>
  SoftmaxState<Real> state(std::size_t part, int64_t row) const {
    const std::byte* address = row_address(lses[part], rows, row);
    if (are_states()) {
      return SoftmaxState<Real>::read_from(address, row_format(lses[part]).column_stride);
    }
    // FlashAttention marks a row without keys with +inf.
    const Real lse = read<Real>(address);
    return std::isinf(lse) ? SoftmaxState<Real>{} : SoftmaxState<Real>::of_one(lse);
  }

  /// Calls `function(kernels, row, merged state)` for each row.
  template <class Function>
  void for_each_row(Executor& executor, const Function& function) const {
    const auto run = [&]<class Real>(Real) {
      const auto& kernels = cpu::active_kernels<Real>();
      const int64_t elements = element_count(outputs[0].shape()) * std::ssize(outputs);
      run_rows(executor, element_count(rows), elements, [&](int64_t row) {
        SoftmaxState<Real> total;
        for (std::size_t part = 0; part < outputs.size(); ++part)
          total.merge(state<Real>(part, row));
        function(kernels, row, total);
      });
    };
    dtype() == DType::float64 ? run(double{}) : run(float{});
  }

  std::span<const ConstView> outputs;
  std::span<const ConstView> lses;
  Dims rows;

 private:
  Checker check_;
};

/// One row in the kernels' type.
template <class Real>
class Row {
 public:
  Row(const cpu::Kernels<Real>& kernels, const Parts& parts, int64_t row)
      : kernels_(kernels),
        rows_(parts.rows),
        row_(row),
        width_(static_cast<int>(parts.outputs[0].shape()[-1])) {
    std::fill_n(values_, round_up(width_, kernels.lanes), 0);
  }

  void add(const ConstView& view, Real weight) {
    kernels_.add_row(row_address(view, rows_, row_), row_format(view), weight, values_);
  }
  void store(const View& view, Real factor) const {
    kernels_.store_rows(
        values_, {.begin = 0, .end = 1}, factor, false,
        {.data = row_address(view, rows_, row_), .row_stride = 0, .format = row_format(view)});
  }
  double dot(const Row& other) const {
    double sum = 0;
    for (int column = 0; column < width_; ++column) {
      sum += double{values_[column]} * other.values_[column];
    }
    return sum;
  }

 private:
  const cpu::Kernels<Real>& kernels_;
  const Dims& rows_;
  int64_t row_;
  int width_;
  Real values_[max_head_dim];
};

/// An empty part's output may hold anything, so it is left out.
template <class Real>
void add_parts(const Parts& parts, int64_t row, const SoftmaxState<Real>& total,
               Row<Real>& merged) {
  for (std::size_t part = 0; part < parts.outputs.size(); ++part) {
    const auto state = parts.state<Real>(part, row);
    if (state.sum != 0) merged.add(parts.outputs[part], state.share_of(total.max) / total.sum);
  }
}

/// With part i's share w: dO_i = w · dO, and d_lse_i = w · (dO·O_i - dO·O + d_lse).
template <class Real>
void differentiate_row(const Parts& parts, const MergeGradients& gradients,
                       const cpu::Kernels<Real>& kernels, int64_t row,
                       const SoftmaxState<Real>& total) {
  Row<Real> merged(kernels, parts, row);
  add_parts(parts, row, total, merged);
  Row<Real> d_out(kernels, parts, row);
  d_out.add(gradients.d_out, 1);
  const std::byte* upstream = row_address(gradients.d_lse, parts.rows, row);
  const Real d_lse =
      parts.are_states()
          ? read<Real>(upstream + row_format(gradients.d_lse).column_stride) * total.sum
          : read<Real>(upstream);
  const double common = d_lse - d_out.dot(merged);

  for (std::size_t part = 0; part < parts.outputs.size(); ++part) {
    const auto state = parts.state<Real>(part, row);
    Row<Real> output(kernels, parts, row);
    Real d_part = 0;
    if (state.sum == 0) {
      output.store(gradients.d_outputs[part], 0);
    } else {
      const Real share = state.share_of(total.max) / total.sum;
      output.add(parts.outputs[part], 1);
      d_out.store(gradients.d_outputs[part], share);
      d_part = share * static_cast<Real>(d_out.dot(output) + common);
    }
    const View& target = gradients.d_lses[part];
    std::byte* address = row_address(target, parts.rows, row);
    write(address, d_part);
    if (parts.are_states()) {
      write(address + row_format(target).column_stride, d_part * state.normaliser());
    }
  }
}

}  // namespace

void merge(std::span<const ConstView> outputs, std::span<const ConstView> lses, const View& out,
           const View& lse, const MergeOptions& options) {
  const Checker check = checker_for("merge", options.executor);
  const Parts parts(check, outputs, lses);
  parts.check_like("out", out, "lse", lse);
  if (!check.on_host())
    return options.executor->accelerator()->merge(check, outputs, lses, out, lse);
  parts.for_each_row(executor_or_default(options.executor), [&](const auto& kernels, int64_t row,
                                                                const auto& total) {
    Row merged(kernels, parts, row);
    add_parts(parts, row, total, merged);
    merged.store(out, 1);
    if (parts.are_states()) {
      total.write_to(row_address(lse, parts.rows, row), row_format(lse).column_stride);
    } else {
      write(row_address(lse, parts.rows, row), total.lse());
    }
  });
}

void merge_backward(std::span<const ConstView> outputs, std::span<const ConstView> lses,
                    const MergeGradients& gradients, Executor& executor) {
  const Checker check("merge_backward");
  const Parts parts(check, outputs, lses);
  parts.check_like("d_out", gradients.d_out, "d_lse", gradients.d_lse);
  if (gradients.d_outputs.size() != outputs.size() || gradients.d_lses.size() != outputs.size()) {
    check.refuse("the gradients have ", gradients.d_outputs.size(), " and ",
                 gradients.d_lses.size(), " parts, expected ", outputs.size());
  }
  for (std::size_t part = 0; part < outputs.size(); ++part) {
    parts.check_like(indexed("d_outputs", part), gradients.d_outputs[part], indexed("d_lses", part),
                     gradients.d_lses[part]);
  }
  parts.for_each_row(executor, [&](const auto& kernels, int64_t row, const auto& total) {
    differentiate_row(parts, gradients, kernels, row, total);
  });
}

}  // namespace regard
