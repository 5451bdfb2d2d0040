// What stands behind a public Layer: any of the layers here, in one form.
#pragma once

#include <functional>

#include "layers/batch.h"
#include "layers/weights.h"
#include "regard/layers.h"

namespace regard::layers {

struct Access {
  static Parameter wrap(std::shared_ptr<Weights> weights) { return Parameter(std::move(weights)); }
  static const std::shared_ptr<Weights>& unwrap(const Parameter& parameter) {
    return parameter.weights_;
  }
};

/// A forward call's checked arguments.
struct Given {
  const Checker& check;
  Batch batch;
  int64_t layer;
  ConstMatrix x{};
  Integers ids{};  // An embedding's, in place of x.
  ConstMatrix source{};
  Integers source_offsets{};
};

/// The last two are given if the caller wants them.
using Backward =
    std::function<void(Pass&, const ConstMatrix& d_y, const Matrix& d_x, const Matrix& d_source)>;

struct Core {
  std::string_view name;
  int64_t inputs;  // 0 for token ids.
  int64_t outputs;
  int64_t source_width = 0;  // 0 if it takes no source.
  /// What it returns refers to the layer, and to the pass's tape.
  std::function<Backward(Pass&, Given&, const Matrix& y)> forward{};
  std::vector<Parameter> parameters{};
};

/// Refuses a layer with 16-bit weights.
void check_trainable(const Checker& check, std::span<const Parameter> parameters);

}  // namespace regard::layers
