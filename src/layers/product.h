// Matrix products on all threads. An element's bits depend only on its own row and column: not on
// the other rows, and not on the threads.
#pragma once

#include <span>

#include "layers/pass.h"
#include "layers/weights.h"

namespace regard::layers {

/// C = A·B + bias + addend
struct Product {
  ConstMatrix a;

  /// B is (steps, columns): the transpose of `weights`, the weights themselves, or `rows`.
  enum class Side : std::uint8_t { transposed_weights, weights, rows } side;
  const Weights* weights = nullptr;
  ConstMatrix rows{};

  float* c;
  cpu::PanelLayout c_layout;
  int64_t columns;
  const float* bias = nullptr;
  const float* addend = nullptr;  // It may be C.
  cpu::PanelLayout addend_layout{};

  bool is_quantised() const { return weights != nullptr && weights->format().is_quantised(); }
};

/// Runs products that do not depend on each other as one job. Each has at least one step.
void multiply(Pass& pass, std::span<const Product> products);

/// The transpose of `matrix`, as a temporary.
Matrix transpose(Pass& pass, const ConstMatrix& matrix);

}  // namespace regard::layers
