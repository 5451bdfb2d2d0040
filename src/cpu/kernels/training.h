// The softmax over a vocabulary, and the optimiser's passes.
#pragma once

#include "cpu/kernels/along_row.h"
#include "cpu/kernels/math.h"

namespace regard::cpu {

/// Longer sums are carried in float64 from one such run to the next.
constexpr int float_run = 1024;

template <class Isa>
SoftmaxSum exponentiate(const float* x, int width, float scale, float* weights) {
  constexpr float none = -infinity<float>;
  Vec<Isa> top = Isa::broadcast(none);
  along_row<Isa>(width, [&](const auto at) { top = Isa::max(top, at.load(x, none)); });
  top = across_lanes<Isa>(top, [](Vec<Isa> a, Vec<Isa> b) { return Isa::max(a, b); });
  double sum = 0;
  for (int first = 0; first < width; first += float_run) {
    sum += sum_along_row<Isa>(std::min(float_run, width - first), [=](const auto at) {
      const Vec<Isa> weight = exp<Isa>((at.load(x + first, none) - top) * scale);
      if (weights != nullptr) at.store(weight, weights + first);
      return weight;
    });
  }
  return {top[0], sum};
}

template <class Isa>
double sum_squares(const float* values, int64_t count) {
  double sum = 0;
  for (int64_t first = 0; first < count; first += float_run) {
    const auto width = static_cast<int>(std::min<int64_t>(float_run, count - first));
    sum += sum_along_row<Isa>(
        width, [=](const auto at) { return at.load(values + first) * at.load(values + first); });
  }
  return sum;
}

template <class Isa>
void adam(const AdamRun& arrays, const AdamFactors& factors) {
  const AdamRun run = arrays;  // Copies that the stores cannot alias.
  const AdamFactors by = factors;
  for (int64_t at = 0; at < run.count; at += Isa::lanes) {
    const Vec<Isa> gradient = load<Isa>(run.gradients + at) * by.gradient;
    const Vec<Isa> mean = load<Isa>(run.means + at) * by.beta1 + gradient * by.one_minus_beta1;
    const Vec<Isa> square =
        load<Isa>(run.squares + at) * by.beta2 + gradient * gradient * by.one_minus_beta2;
    const Vec<Isa> change = mean * by.step / (Isa::sqrt(square * by.square) + by.epsilon);
    store<Isa>(load<Isa>(run.values + at) * by.decay - change, run.values + at);
    store<Isa>(mean, run.means + at);
    store<Isa>(square, run.squares + at);
    store<Isa>(Vec<Isa>{}, run.gradients + at);
  }
}

}  // namespace regard::cpu
