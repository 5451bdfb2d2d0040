#include "mixers.h"

#include <cmath>

namespace experiments {
namespace {

float sigmoid(float x) {
  return 1 / (1 + std::exp(-x));
}

/// Calls `visit(index in x, index in a step's first half, unit)` for one time of x (B, L, width).
template <class Visit>
void each_unit(const Array& x, int64_t time, const Visit& visit) {
  const int64_t width = x.shape[2];
  for (int64_t row = 0; row < x.shape[0]; ++row) {
    for (int64_t unit = 0; unit < width; ++unit) {
      visit((row * x.shape[1] + time) * width + unit, 2 * row * width + unit, unit);
    }
  }
}

/// (B, L, width) as (B, L, 1, width).
regard::View one_head(Array& x) {
  return x.heads(1).transposed(1, 2);
}

regard::DeltaRuleOptions delta_options() {
  return {.scale = 1, .normalize = true};
}

}  // namespace

Recurrent::Recurrent(int64_t width, int64_t span, Random& random)
    : width_(width), linear_({.inputs = 2 * width, .outputs = 2 * width}, random) {
  draw(linear_.parameter("weight"), 1 / std::sqrt(2 * width), random);
  for (int64_t unit = 0; unit < width; ++unit) {
    biases_.push_back(std::log(static_cast<float>(1 + below(random, span))));
  }
}

void Recurrent::forward(Array& x, regard::Tape& tape) {
  inputs_.assign(x.shape[1] + 1, Array({x.shape[0], 2 * width_}));
  gates_ = inputs_;
  for (int64_t time = 0; time < x.shape[1]; ++time) {
    std::vector<float>& input = inputs_[time].values;
    std::vector<float>& gates = gates_[time].values;
    each_unit(x, time, [&](int64_t token, int64_t at, int64_t) { input[at] = x.values[token]; });
    linear_.forward(inputs_[time], gates_[time], {.tape = &tape});
    each_unit(x, time, [&](int64_t token, int64_t at, int64_t unit) {
      const float fresh = gates[at] = 2 * sigmoid(2 * gates[at]) - 1;
      const float z = gates[at + width_] = sigmoid(gates[at + width_] + biases_[unit]);
      x.values[token] += inputs_[time + 1].values[at + width_] =
          z * input[at + width_] + (1 - z) * fresh;
    });
  }
}

void Recurrent::backward(Array& d, regard::Tape& tape) {
  Array d_input({d.shape[0], 2 * width_});
  Array kept(d_input.shape);  // What reaches h through the gate.
  for (int64_t time = d.shape[1] - 1; time >= 0; --time) {
    std::vector<float>& gates = gates_[time].values;
    each_unit(d, time, [&](int64_t token, int64_t at, int64_t) {
      const float d_h = d.values[token] + d_input.values[at + width_] + kept.values[at];
      const float fresh = gates[at];
      const float z = gates[at + width_];
      gates[at] = d_h * (1 - z) * (1 - fresh * fresh);
      gates[at + width_] = d_h * (inputs_[time].values[at + width_] - fresh) * z * (1 - z);
      kept.values[at] = d_h * z;
    });
    linear_.backward(tape, gates_[time], {.d_x = d_input});
    each_unit(d, time,
              [&](int64_t token, int64_t at, int64_t) { d.values[token] += d_input.values[at]; });
  }
}

void Recurrent::add_parameters(regard::AdamW& optimiser) const {
  optimiser.add(linear_.parameters());
}

DeltaRule::DeltaRule(int64_t width, int64_t keys, Random& random) {
  for (const int64_t outputs : {keys, keys, width, int64_t{1}}) {
    layers_.emplace_back(regard::LinearOptions{width, outputs}, random);
  }
}

void DeltaRule::forward(Array& x, regard::Tape& tape) {
  inputs_.clear();
  for (const regard::Linear& layer : layers_) {
    inputs_.emplace_back(
        regard::Dims{x.shape[0], x.shape[1], layer.parameter("weight").shape()[0]});
    layer.forward(x, inputs_.back(), {.tape = &tape});
  }
  for (float& beta : inputs_[3].values) beta = sigmoid(beta);
  no_decay_ = Array(inputs_[3].shape);
  Array out(x.shape);
  regard::gated_delta_rule(one_head(inputs_[0]), one_head(inputs_[1]), one_head(inputs_[2]),
                           no_decay_, inputs_[3], one_head(out), delta_options());
  x += out;
}

void DeltaRule::backward(Array& d, regard::Tape& tape) {
  std::vector<Array> gradients = inputs_;
  regard::gated_delta_rule_backward(one_head(inputs_[0]), one_head(inputs_[1]),
                                    one_head(inputs_[2]), no_decay_, inputs_[3], {one_head(d)},
                                    {.q = one_head(gradients[0]),
                                     .k = one_head(gradients[1]),
                                     .v = one_head(gradients[2]),
                                     .beta = gradients[3]},
                                    delta_options());
  for (std::size_t at = 0; at < gradients[3].values.size(); ++at) {
    gradients[3].values[at] *= inputs_[3].values[at] * (1 - inputs_[3].values[at]);
  }
  Array part(d.shape);
  for (int which = 3; which >= 0; --which) {
    layers_[which].backward(tape, gradients[which], {.d_x = part});
    d += part;
  }
}

void DeltaRule::add_parameters(regard::AdamW& optimiser) const {
  for (const regard::Linear& layer : layers_) optimiser.add(layer.parameters());
}

}  // namespace experiments
