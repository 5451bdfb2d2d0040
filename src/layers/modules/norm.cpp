#include "layers/modules/norm.h"

#include <cmath>
#include <numeric>

namespace regard::layers {

void check_options(const Checker& check, const NormOptions& options) {
  check.in_range("width", options.width, 1, max_width);
  check.in_range("kind", static_cast<int>(options.kind), 0, static_cast<int>(NormKind::rms));
  check.between("epsilon", options.epsilon, 0, 1);
}

Norm::Norm(WeightSet& set, const std::string& prefix, const NormOptions& options, bool bias)
    : weight_(set.add(prefix + "weight", {options.width}, 1)),
      bias_(bias && options.kind == NormKind::layer ? set.add(prefix + "bias", {options.width})
                                                    : nullptr),
      epsilon_(static_cast<float>(options.epsilon)),
      centres_(options.kind == NormKind::layer) {}

void Norm::forward(Pass& pass, const ConstMatrix& x, const Matrix& y) const {
  pass.each_row(x, 2, [&](int64_t index) { normalise(pass, x.row(index), y.row(index)); });
}

void Norm::fold_into(std::span<double> direction, const float* x) const {
  const auto width = static_cast<double>(direction.size());
  const auto centre = [&](const auto* values) {
    return centres_ ? std::accumulate(values, values + direction.size(), 0.0) / width : 0;
  };
  const double mean = centre(x);
  double variance = 0;
  for (std::size_t at = 0; at < direction.size(); ++at) {
    variance += (x[at] - mean) * (x[at] - mean) / width;
    direction[at] *= weight_->floats()[at];
  }
  const double shift = centre(direction.data());
  for (double& value : direction) value = (value - shift) / std::sqrt(variance + epsilon_);
}

void Norm::forward_heads(Pass& pass, const Matrix& rows) const {
  pass.each_row(rows, 4, [&](int64_t index) {
    for (float* head = rows.row(index); head < rows.row(index) + rows.columns;
         head += weight_->outputs())
      normalise(pass, head, head);
  });
}

void Norm::forward_adding(Pass& pass, const Matrix& x, const ConstMatrix& addend,
                          const Matrix& y) const {
  pass.each_row(x, 3, [&](int64_t index) {
    normalise(pass, x.row(index), x.row(index));
    std::transform(x.row(index), x.row(index) + x.columns, addend.row(index), y.row(index),
                   std::plus());
  });
}

void Norm::backward(Pass& pass, const ConstMatrix& x, const ConstMatrix& d_y, const Matrix& d_x,
                    const ConstMatrix& addend) const {
  const auto scope = pass.scope();
  // Each task has sums of its own.
  const Matrix d_weights = pass.temporary(ceil_div(x.rows, rows_in_task), x.columns);
  const Matrix d_biases = pass.temporary(d_weights.rows, x.columns);
  pass.each_row(x, 4, [&](int64_t index) {
    const cpu::NormGradients gradients{.x = d_x.row(index),
                                       .addend = addend.row(index),
                                       .weight = d_weights.row(index / rows_in_task),
                                       .bias = d_biases.row(index / rows_in_task)};
    if (index % rows_in_task == 0) {
      std::fill_n(gradients.weight, x.columns, 0.0F);
      std::fill_n(gradients.bias, x.columns, 0.0F);
    }
    pass.kernels().normalise_backward(row(x.row(index)), d_y.row(index), gradients);
  });
  add_rows(pass, d_weights, weight_->gradient());
  if (bias_ != nullptr) add_rows(pass, d_biases, bias_->gradient());
}

}  // namespace regard::layers
