#include "regard/positions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "attention/accelerator.h"
#include "attention/operand.h"
#include "base/errors.h"
#include "base/limits.h"
#include "base/rotary.h"
#include "base/scratch.h"
#include "base/threads/parallel.h"
#include "cpu/path.h"

namespace regard {
namespace {

void check_tables(const Checker& check, const ConstView& positions, const ConstView& cos,
                  const ConstView& sin) {
  check.well_formed("cos", cos);
  check.floating("cos", cos);
  if (cos.rank() != 2) {
    check.refuse("cos has shape ", cos.shape(), ", expected (positions, dims / 2)");
  }
  check.input("sin", sin, cos.dtype(), cos.shape());
  check.integer("positions", positions);
  const int64_t count = check.on_host() ? element_count(positions.shape()) : 0;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t position =
        read_integer(row_address(positions, positions.shape(), index), positions.dtype());
    check.in_range("a position in the tables", position, 0, cos.shape()[0] - 1);
  }
}

/// Returns how many channels rotate.
int check_rope(const Checker& check, const ConstView& x, const ConstView& positions,
               const View& out, const RopeOptions& options) {
  check.well_formed("x", x);
  check.floating("x", x);
  if (x.rank() == 0) check.refuse("x has shape (), expected (..., head size)");
  const int64_t width = x.shape()[-1];
  check.in_range("the head size of x", width, 1, max_head_dim);
  check.output("out", out, x.dtype(), x.shape());

  check.well_formed("positions", positions);
  if (!is_floating(positions.dtype())) check.integer("positions", positions);
  // Broadcasting would line the B of (B, L) up with the heads of (B, H, L, D).
  if (positions.rank() < x.rank() - 1 && element_count(drop_last(positions.shape(), 1)) > 1) {
    check.refuse("positions has shape ", positions.shape(),
                 ", expected (L,) or one axis for each of ", drop_last(x.shape(), 1),
                 ", such as (B, 1, L)");
  }
  check.broadcasts("positions", positions, drop_last(x.shape(), 1), "x without its last axis");

  if (options.cos.has_value() != options.sin.has_value()) {
    check.refuse(options.cos ? "sin" : "cos", " is missing, expected both tables or neither");
  }
  if (options.cos && options.sin) check_tables(check, positions, *options.cos, *options.sin);
  if (!(options.base > 0 && std::isfinite(options.base))) {
    check.refuse("base is ", options.base, ", expected a positive number");
  }
  const int64_t dims = options.dims.value_or(options.cos ? 2 * options.cos->shape()[1] : width);
  if (dims < 0 || dims > width || dims % 2 != 0) {
    check.refuse("dims is ", dims, ", expected an even number up to the head size, ", width);
  }
  if (options.cos && dims != 2 * options.cos->shape()[1]) {
    check.refuse("cos has shape ", options.cos->shape(), ", expected ", dims / 2,
                 " columns, half of dims");
  }
  return static_cast<int>(dims);
}

/// The angles of a few positions are worked out once, and then rotate all the rows that share them.
template <class Real>
class Rotation {
 public:
  static constexpr int64_t task_positions = 32;

  Rotation(const ConstView& x, const ConstView& positions, const View& out,
           const RopeOptions& options, int dims)
      : x_(x),
        out_(out),
        options_(options),
        pairs_(dims / 2),
        kernels_(cpu::active_kernels<Real>()),
        own_axes_(drop_last(x.shape(), 1)),
        shared_axes_(own_axes_),
        positions_(positions, own_axes_, Axes::none) {
    for (int axis = 0; axis < own_axes_.size(); ++axis) {
      (positions_.batch_strides()[axis] == 0 ? own_axes_ : shared_axes_)[axis] = 1;
    }
  }

  void run(Executor& executor) const {
    const int workers = workers_for_elements(executor, element_count(x_.shape()));
    const int64_t count = element_count(own_axes_);
    const Scratch scratch(
        [&](Arena& arena) {
          double* frequencies = arena.take<double>(pairs_);
          for (int pair = 0; frequencies != nullptr && pair < pairs_; ++pair) {
            frequencies[pair] = frequency(options_.base, pair, 2 * pairs_);
          }
          return frequencies;
        },
        workers,
        [&](const double* /*frequencies*/, Arena& arena) {
          return arena.take<Real>(task_positions * 2 * pairs_);
        });
    run_tasks(executor, workers, ceil_div(count, task_positions), [&](int64_t task, int worker) {
      const int64_t first = task * task_positions;
      const int64_t last = std::min(count, first + task_positions);
      Real* table = scratch.worker(worker);
      const auto angles = [&](int64_t index) { return table + (index - first) * 2 * pairs_; };
      for (int64_t index = first; index < last; ++index) {
        find_angles(index, scratch.shared(), angles(index));
      }
      for (int64_t other = 0; other < element_count(shared_axes_); ++other) {
        for (int64_t index = first; index < last; ++index) rotate(index, other, angles(index));
      }
    });
  }

 private:
  void find_angles(int64_t index, const double* frequencies, Real* angles) const {
    const InputSlice slice = positions_.slice(index, own_axes_);
    const int64_t whole = is_floating(slice.dtype) ? 0 : read_integer(slice.data, slice.dtype);
    if (options_.cos && options_.sin) {
      for (int pair = 0; pair < pairs_; ++pair) {
        const auto look_up = [&](const ConstView& table) {
          return read_real<Real>(row_address(table, table.shape(), whole * pairs_ + pair),
                                 table.dtype());
        };
        angles[pair] = look_up(*options_.cos);
        angles[pairs_ + pair] = look_up(*options_.sin);
      }
    } else {
      fill_angles(is_floating(slice.dtype) ? slice.real<double>(0) : static_cast<double>(whole),
                  {frequencies, frequencies + pairs_}, angles);
    }
    for (int pair = 0; options_.inverse && pair < pairs_; ++pair) angles[pairs_ + pair] *= -1;
  }

  void rotate(int64_t index, int64_t other, const Real* angles) const {
    const auto address = [&](const auto& view) {
      return row_address(view, own_axes_, index) +
             offset_of(other, shared_axes_, view.strides()) * size_of(view.dtype());
    };
    Real row[max_head_dim];
    kernels_.load_row(address(x_), row_format(x_), row);
    rotate_row(angles, pairs_, options_.interleaved, row);
    kernels_.store_rows(row, {.begin = 0, .end = 1}, 1, false,
                        {.data = address(out_), .row_stride = 0, .format = row_format(out_)});
  }

  const ConstView& x_;
  const View& out_;
  const RopeOptions& options_;
  int pairs_;
  cpu::Kernels<Real> kernels_;
  Dims own_axes_;     // The rows' shape, with 1 where the positions broadcast,
  Dims shared_axes_;  // and with 1 where they do not.
  Input positions_;
};

void check_table(const Checker& check, const View& out, int rank, Checker::Name expected) {
  check.well_formed("out", out);
  check.floating("out", out);
  if (out.rank() != rank) check.refuse("out has shape ", out.shape(), ", expected ", expected);
  check.output("out", out, out.dtype(), out.shape());
}

}  // namespace

void rope(const ConstView& x, const ConstView& positions, const View& out,
          const RopeOptions& options) {
  const Checker check = checker_for("rope", options.executor);
  const int dims = check_rope(check, x, positions, out, options);
  if (element_count(x.shape()) == 0) return;
  Executor& executor = executor_or_default(options.executor);
  if (!check.on_host()) {
    executor.accelerator()->rope(check, x, positions, out, options, dims);
  } else if (x.dtype() == DType::float64) {
    Rotation<double>(x, positions, out, options, dims).run(executor);
  } else {
    Rotation<float>(x, positions, out, options, dims).run(executor);
  }
}

void alibi_slopes(const View& out) {
  check_table(Checker("alibi_slopes"), out, 1, "(heads,)");
  // A power of two n gets 2^(-8i/n). Heads beyond it get every other slope of 2n heads.
  const auto regular =
      static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(out.shape()[0])));
  for (int64_t head = 0; head < out.shape()[0]; ++head) {
    const double step =
        head < regular ? static_cast<double>(head + 1) : static_cast<double>(head - regular) + 0.5;
    write_real(row_address(out, out.shape(), head), out.dtype(),
               std::exp2(-8 * step / static_cast<double>(regular)));
  }
}

void sinusoidal(const View& out) {
  check_table(Checker("sinusoidal"), out, 2, "(length, width)");
  const int64_t length = out.shape()[0];
  const int64_t width = out.shape()[1];
  if (length == 0 || width == 0) return;
  std::vector<double> frequencies(width);
  for (int64_t column = 0; column < width; ++column) {
    frequencies[column] = sinusoid_frequency(column, width);
  }
  for (int64_t position = 0; position < length; ++position) {
    for (int64_t column = 0; column < width; ++column) {
      write_real(row_address(out, out.shape(), position * width + column), out.dtype(),
                 sinusoid(position, column, frequencies[column]));
    }
  }
}

}  // namespace regard
