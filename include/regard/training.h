// A loss and an optimiser for the layers. docs/layers.md describes them.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "regard/executor.h"
#include "regard/parameter.h"

namespace regard {

struct CrossEntropyOptions {
  /// Receives the gradient. It may be `logits`.
  std::optional<View> d_logits{};
  /// Null stands for `default_executor()`.
  Executor* executor = nullptr;
};

/// The mean of -log softmax(logits)[target], for logits (..., classes) and integer targets (...).
/// Rows whose target is negative do not count. If none counts, the loss is 0.
REGARD_API double cross_entropy(const ConstView& logits, const ConstView& targets,
                                const CrossEntropyOptions& options = {});

/// Set these by name: later releases may add fields between them.
struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  /// It applies to matrices, and not to biases and norms.
  double weight_decay = 0.01;
  /// Gradients are scaled down together until their norm is at most this.
  std::optional<double> max_norm{};
};

namespace layers {
class Optimiser;
}  // namespace layers

/// An optimiser that has been moved from may only be assigned to or destroyed.
class REGARD_API AdamW {
 public:
  explicit AdamW(const AdamWOptions& options = {});
  AdamW(AdamW&& other) noexcept;
  AdamW& operator=(AdamW&& other) noexcept;
  ~AdamW();

  /// Before the first step. A parameter that layers share counts once.
  void add(std::span<const Parameter> parameters);

  /// Moves the parameters, clears their gradients, and returns the gradients' norm before clipping.
  /// If that is not finite, it only clears them.
  double step(double learning_rate, Executor* executor = nullptr);

 private:
  std::unique_ptr<layers::Optimiser> optimiser_;
};

}  // namespace regard
