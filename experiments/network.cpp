#include "network.h"

#include <algorithm>
#include <numeric>

namespace experiments {

Array::Array(const regard::Dims& shape)
    : shape(shape),
      values(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies())) {}

Array& Array::operator+=(const Array& other) {
  std::ranges::transform(values, other.values, values.begin(), std::plus());
  return *this;
}

regard::View Array::heads(int64_t count) {
  return regard::View(values.data(), {shape[0], shape[1], count, shape[2] / count})
      .transposed(1, 2);
}

void Attention::forward(Array& x, regard::Tape& tape) {
  input = Array(x.shape);
  Array mixed(x.shape);
  norm_.forward(x, input, {.tape = &tape});
  layer.forward(input, mixed, {.tape = &tape});
  x += mixed;
}

void Attention::backward(Array& d, regard::Tape& tape) {
  Array inner(d.shape);
  layer.backward(tape, d, {.d_x = inner});
  norm_.backward(tape, inner, {.d_x = inner});
  d += inner;
}

void Attention::add_parameters(regard::AdamW& optimiser) const {
  optimiser.add(layer.parameters());
  optimiser.add(norm_.parameters());
}

Network::Network(const regard::EmbeddingOptions& options, int64_t classes, Random& random)
    : width_(options.width),
      classes_(classes),
      embedding_(options, random),
      norm_({.width = width_}),
      head_({.inputs = width_, .outputs = classes}, random) {
  optimiser_.add(embedding_.parameters());
  optimiser_.add(norm_.parameters());
  optimiser_.add(head_.parameters());
}

Array Network::logits(const Examples& examples) {
  tape_.clear();
  Array x({examples.shape[0], examples.shape[1], width_});
  Array result({examples.shape[0], examples.shape[1], classes_});
  embedding_.forward({examples.ids.data(), examples.shape}, x, {.tape = &tape_});
  for (const auto& mixer : mixers_) mixer->forward(x, tape_);
  norm_.forward(x, x, {.tape = &tape_});
  head_.forward(x, result, {.tape = &tape_});
  return result;
}

Array Network::learn(const Examples& examples, double rate) {
  Array scores = logits(examples);
  regard::cross_entropy(scores, {examples.targets.data(), examples.shape}, {.d_logits = scores});
  Array d({examples.shape[0], examples.shape[1], width_});
  head_.backward(tape_, scores, {.d_x = d});
  norm_.backward(tape_, d, {.d_x = d});
  for (std::size_t index = mixers_.size(); index-- > 0;) mixers_[index]->backward(d, tape_);
  embedding_.backward(tape_, d);
  optimiser_.step(rate);
  return d;
}

void Network::train(const Task& task, Random& random, int64_t steps, double rate) {
  for (int64_t step = 0; step < steps; ++step) learn(task(random), rate);
}

double Network::accuracy(const Task& task, Random& random) {
  double right = 0;
  double counted = 0;
  while (counted < 400) {
    const Examples examples = task(random);
    const Array scores = logits(examples);
    for (int64_t token = 0; token < std::ssize(examples.targets); ++token) {
      if (examples.targets[token] < 0) continue;
      const float* row = &scores.values[token * classes_];
      right += std::max_element(row, row + classes_) - row == examples.targets[token] ? 1 : 0;
      ++counted;
    }
  }
  return right / counted;
}

Examples previous_token_task(Random& random) {
  Examples examples(32, 16);
  for (std::size_t token = 0; token < examples.ids.size(); ++token) {
    examples.ids[token] = below(random, previous_token_symbols);
    if (token % 16 > 0) examples.targets[token] = examples.ids[token - 1];
  }
  return examples;
}

}  // namespace experiments
