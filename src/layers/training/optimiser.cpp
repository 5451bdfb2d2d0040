#include "layers/training/optimiser.h"

#include <numeric>

#include "layers/core.h"

namespace regard {
namespace layers {
namespace {

constexpr int64_t run_length = 16384;

}  // namespace

Optimiser::Optimiser(const Checker& check, const AdamWOptions& options) : options_(options) {
  check.between("beta1", options.beta1, 0, 0.999999);
  check.between("beta2", options.beta2, 0, 0.999999);
  check.between("epsilon", options.epsilon, 1e-30, 1);
  check.between("weight_decay", options.weight_decay, 0, 1e30);
  check.between("max_norm", options.max_norm.value_or(1), 1e-30, 1e30);
}

void Optimiser::add(const std::shared_ptr<Weights>& weights) {
  if (std::ranges::count(entries_, weights, &Entry::weights) > 0) return;
  float* gradient = weights->gradient();
  const Entry& entry = entries_.emplace_back(weights, zeros_like(*weights), zeros_like(*weights));
  for (int64_t first = 0; first < weights->size(); first += run_length) {
    runs_.push_back({{.values = weights->floats() + first,
                      .gradients = gradient + first,
                      .means = reinterpret_cast<float*>(entry.means.get()) + first,
                      .squares = reinterpret_cast<float*>(entry.squares.get()) + first,
                      .count = std::min(run_length, weights->size() - first)},
                     weights->is_matrix()});
  }
}

void Optimiser::clear_gradients() {
  for (const Run& run : runs_) std::fill_n(run.arrays.gradients, run.arrays.count, 0.0F);
}

double Optimiser::step(Pass& pass, double learning_rate) {
  const auto scope = pass.scope();
  const int64_t tasks = std::ssize(runs_);
  const auto each_run = [&](const auto& function) {
    run_tasks(pass.executor(), workers_for_elements(pass.executor(), tasks * run_length / 4), tasks,
              [&](int64_t task, int /*worker*/) { function(task, runs_[task].arrays); });
  };
  auto* squares = pass.temporaries().take<double>(tasks);
  each_run([&](int64_t task, const cpu::AdamRun& run) {
    squares[task] = pass.kernels().sum_squares(run.gradients, run.count);
  });
  const double norm = std::sqrt(std::accumulate(squares, squares + tasks, 0.0));
  if (!std::isfinite(norm)) {
    clear_gradients();
    return norm;
  }

  const auto steps = static_cast<double>(++steps_);
  const auto& [beta1, beta2, epsilon, weight_decay, max_norm] = options_;
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const cpu::AdamFactors plain{
      .gradient = narrow(max_norm && norm > *max_norm ? *max_norm / norm : 1),
      .beta1 = narrow(beta1),
      .beta2 = narrow(beta2),
      .one_minus_beta1 = narrow(1 - beta1),
      .one_minus_beta2 = narrow(1 - beta2),
      .decay = 1,
      .step = narrow(learning_rate / (1 - std::pow(beta1, steps))),
      .square = narrow(1 / (1 - std::pow(beta2, steps))),
      .epsilon = narrow(epsilon)};
  cpu::AdamFactors decaying = plain;
  decaying.decay = narrow(1 - learning_rate * weight_decay);
  each_run([&](int64_t task, const cpu::AdamRun& run) {
    pass.kernels().adam(run, runs_[task].decays ? decaying : plain);
  });
  return norm;
}

}  // namespace layers

AdamW::AdamW(const AdamWOptions& options)
    : optimiser_(std::make_unique<layers::Optimiser>(Checker("AdamW"), options)) {}
AdamW::AdamW(AdamW&& other) noexcept = default;
AdamW& AdamW::operator=(AdamW&& other) noexcept = default;
AdamW::~AdamW() = default;

void AdamW::add(std::span<const Parameter> parameters) {
  const Checker check("AdamW.add");
  if (optimiser_->steps() > 0) check.refuse("a step has been taken, expected parameters before it");
  layers::check_trainable(check, parameters);
  for (const Parameter& parameter : parameters) optimiser_->add(layers::Access::unwrap(parameter));
}

double AdamW::step(double learning_rate, Executor* executor) {
  Checker("AdamW.step").between("learning_rate", learning_rate, 0, 1e30);
  layers::Pass pass(executor);
  return optimiser_->step(pass, learning_rate);
}

}  // namespace regard
