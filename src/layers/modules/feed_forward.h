// y = down(f(up(x))), or down(f(gate(x)) · up(x)).
#pragma once

#include "layers/modules/linear.h"

namespace regard::layers {

class FeedForward {
 public:
  struct Saved {
    ConstMatrix x;
    Matrix before;  // What f takes.
    Matrix factor;  // What its result is multiplied by, if gated.
    Matrix after;
  };

  FeedForward(WeightSet& set, const std::string& prefix, const FeedForwardOptions& options);

  /// The addends are as in Linear.
  Saved forward(Pass& pass, const ConstMatrix& x, const Matrix& y,
                const ConstMatrix& addend = {}) const;
  void backward(Pass& pass, const Saved& saved, const ConstMatrix& d_y, const Matrix& d_x,
                const ConstMatrix& addend = {}) const;

 private:
  Activation activation_;
  Linear before_;
  std::optional<Linear> factor_;
  Linear down_;
};

/// after = f(before), times `factor` if that is given. `after` may be `before`.
void activate(const Pass& pass, Activation function, const ConstMatrix& before,
              const ConstMatrix& factor, const Matrix& after);

void check_options(const Checker& check, const FeedForwardOptions& options);

}  // namespace regard::layers
