// A linear layer and the function after it, as heads have.
#pragma once

#include <cmath>
#include <variant>

#include "layers/modules/feed_forward.h"

namespace regard::layers {

struct Tanh {};
using Nonlinearity = std::variant<std::monostate, Tanh, Activation>;

class Dense {
 public:
  Dense(WeightSet& set, const std::string& prefix, const LinearOptions& options,
        Nonlinearity function)
      : linear_(set, prefix, options), function_(function) {}

  /// The result is a temporary.
  Matrix forward(Pass& pass, const ConstMatrix& x) const {
    const Matrix y = pass.temporary(x.rows, linear_.outputs());
    linear_.forward(pass, x, y);
    if (const auto* activation = std::get_if<Activation>(&function_))
      activate(pass, *activation, y, {}, y);
    if (!std::holds_alternative<Tanh>(function_)) return y;
    pass.each_row(y, 32, [&](int64_t row) {
      for (float& value : std::span(y.row(row), y.columns)) value = std::tanh(value);
    });
    return y;
  }

 private:
  Linear linear_;
  Nonlinearity function_;
};

}  // namespace regard::layers
