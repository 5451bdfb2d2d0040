// Between the caller's views, of any type and strides, and matrices. The views have been checked.
#pragma once

#include "layers/batch.h"

namespace regard::layers {

/// Refuses a view that is not floating, or not (..., width).
void check_rows(const Checker& check, Checker::Name name, const ConstView& view, int64_t width);
/// Refuses a view that is not a floating output of this shape.
void check_result(const Checker& check, Checker::Name name, const View& view, const Dims& shape);

/// A copy that the pass keeps.
Matrix copy_rows(Pass& pass, const ConstView& view);
Integers copy_integers(Pass& pass, const ConstView& view);
/// The view's own memory if it has the right form, or else a copy.
ConstMatrix read_rows(Pass& pass, const ConstView& view);

/// Where to write a result: the view's own memory if it has the right form.
class ResultRows {
 public:
  ResultRows(Pass& pass, const View& view);

  const Matrix& matrix() const { return matrix_; }
  /// Makes sure that the result is in the view.
  void finish(const Pass& pass) const;

 private:
  View view_;
  Matrix matrix_;
};

}  // namespace regard::layers
