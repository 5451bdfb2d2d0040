// The gradient of an array that broadcasts: a bias, sinks or w.
#pragma once

#include <optional>

#include "attention/operand.h"
#include "base/scratch.h"
#include "regard/executor.h"

namespace regard {

/// Sets a view to 0, if there is one.
void clear(const std::optional<View>& target, Executor& executor);

class BroadcastSum {
 public:
  /// `target` may be absent. `terms` is how many values will be added to it in all.
  BroadcastSum(const std::optional<View>& target, const Dims& batch, Axes axes, double terms,
               Arena& arena);

  explicit operator bool() const { return target_.has_value(); }
  /// Whether any element gets more than one term.
  bool shared() const { return shared_; }

  void clear(Executor& executor) const { regard::clear(sums_, executor); }

  /// Adds `count` values along a row of a slice of `sums()`, from the element at `first` on.
  template <class Real>
  static void add(const OutputSlice& slice, std::byte* first, const Real* values, int64_t count) {
    if (slice.dtype == DType::float64) {
      add_as<double>(first, slice.column_stride, values, count);
    } else {
      add_as<float>(first, slice.column_stride, values, count);
    }
  }
  const Output& sums() const { return operand_; }

  /// Leaves the result in the target.
  void finish() const;

 private:
  template <class Sum, class Real>
  static void add_as(std::byte* first, int64_t stride, const Real* values, int64_t count) {
    const auto add_all = [&](int64_t step) {
      for (int64_t i = 0; i < count; ++i) {
        write(first + i * step, read<Sum>(first + i * step) + static_cast<Sum>(values[i]));
      }
    };
    stride == sizeof(Sum) ? add_all(sizeof(Sum)) : add_all(stride);  // The first is vectorised.
  }

  std::optional<View> target_;
  std::optional<View> sums_;
  Output operand_;
  bool shared_ = false;
};

}  // namespace regard
