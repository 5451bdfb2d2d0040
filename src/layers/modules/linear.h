// y = x · weightᵀ + bias
#pragma once

#include <string>

#include "base/errors.h"
#include "layers/product.h"
#include "regard/layers.h"

namespace regard::layers {

class Linear {
 public:
  Linear(WeightSet& set, const std::string& prefix, const LinearOptions& options);
  Linear(Weights* weight, Weights* bias) : weight_(weight), bias_(bias) {}

  const Weights& weight() const { return *weight_; }
  int64_t inputs() const { return weight_->inputs(); }
  int64_t outputs() const { return weight_->outputs(); }

  /// `forward`, to be run together with others.
  Product product(const ConstMatrix& x, const Matrix& y, const ConstMatrix& addend = {}) const;
  /// `addend` joins the result, and may be `y`.
  void forward(Pass& pass, const ConstMatrix& x, const Matrix& y,
               const ConstMatrix& addend = {}) const;

  /// Takes the transpose of x, which layers with the same input share. `d_x` may be left out.
  /// `addend` joins it, and may be it.
  void backward(Pass& pass, const ConstMatrix& x_transposed, const ConstMatrix& d_y,
                const Matrix& d_x, const ConstMatrix& addend = {}) const;

 private:
  Weights* weight_;
  Weights* bias_;
};

void check_options(const Checker& check, const LinearOptions& options);

}  // namespace regard::layers
