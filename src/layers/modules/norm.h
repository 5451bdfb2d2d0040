// LayerNorm and RMSNorm.
#pragma once

#include "base/errors.h"
#include "layers/pass.h"
#include "layers/weights.h"
#include "regard/layers.h"

namespace regard::layers {

class Norm {
 public:
  Norm(WeightSet& set, const std::string& prefix, const NormOptions& options);

  /// `y` may be `x`.
  void forward(Pass& pass, const ConstMatrix& x, const Matrix& y) const;
  /// `addend` joins `d_x`, which may be either it or `d_y`.
  void backward(Pass& pass, const ConstMatrix& x, const ConstMatrix& d_y, const Matrix& d_x,
                const ConstMatrix& addend = {}) const;

 private:
  cpu::NormRow row(const ConstMatrix& x, int64_t index) const {
    return {x.row(index), weight_->floats(), x.width(), epsilon_, bias_ != nullptr};
  }

  Weights* weight_;
  Weights* bias_;  // RMSNorm has none.
  float epsilon_;
};

void check_options(const Checker& check, const NormOptions& options);

}  // namespace regard::layers
