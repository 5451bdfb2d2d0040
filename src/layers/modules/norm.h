// LayerNorm and RMSNorm.
#pragma once

#include "base/errors.h"
#include "layers/pass.h"
#include "layers/weights.h"
#include "regard/layers.h"

namespace regard::layers {

class Norm {
 public:
  Norm(WeightSet& set, const std::string& prefix, const NormOptions& options, bool bias = true);

  /// `y` may be `x`.
  void forward(Pass& pass, const ConstMatrix& x, const Matrix& y) const;
  /// In place, for rows that are several of its inputs side by side.
  void forward_heads(Pass& pass, const Matrix& rows) const;
  /// y = addend + norm(x), which overwrites `x`. `y` may be `addend`.
  void forward_adding(Pass& pass, const Matrix& x, const ConstMatrix& addend,
                      const Matrix& y) const;
  /// `addend` joins `d_x`, which may be either it or `d_y`.
  void backward(Pass& pass, const ConstMatrix& x, const ConstMatrix& d_y, const Matrix& d_x,
                const ConstMatrix& addend = {}) const;

  /// Turns a direction in the output into one in the input, with the scale held at what `x` gets.
  void fold_into(std::span<double> direction, const float* x) const;

 private:
  cpu::NormRow row(const float* x) const {
    return {x, weight_->floats(), static_cast<int>(weight_->outputs()), epsilon_, centres_};
  }
  void normalise(const Pass& pass, const float* x, float* y) const {
    pass.kernels().normalise(row(x), bias_ == nullptr ? nullptr : bias_->floats(), y);
  }

  Weights* weight_;
  Weights* bias_;  // RMSNorm has none.
  float epsilon_;
  bool centres_;
};

void check_options(const Checker& check, const NormOptions& options);

}  // namespace regard::layers
