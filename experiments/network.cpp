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

Projected::Projected(int64_t width, bool shared, regard::AttentionOptions options, Random& random)
    : options_(std::move(options)),
      query_({width, width, false}, random),
      layers_{query_, shared ? query_ : regard::Linear({width, width, false}, random),
              regard::Linear({width, width, false}, random)} {}

void Projected::forward(Array& x, regard::Tape& tape) {
  for (int which = 0; which < 3; ++which) {
    qkv_[which] = Array(x.shape);
    layers_[which].forward(x, qkv_[which], {.tape = &tape});
  }
  out_ = Array(x.shape);
  state_ = Array({x.shape[0], 1, x.shape[1], 2});
  options_.state = state_;
  regard::attention(qkv_[0].heads(1), qkv_[1].heads(1), qkv_[2].heads(1), out_.heads(1), options_);
  x += out_;
}

void Projected::backward(Array& d, regard::Tape& tape) {
  Array d_qkv[] = {Array(d.shape), Array(d.shape), Array(d.shape)};
  regard::attention_backward(
      qkv_[0].heads(1), qkv_[1].heads(1), qkv_[2].heads(1),
      {.out = out_.heads(1), .state = state_, .d_out = d.heads(1)},
      {.q = d_qkv[0].heads(1), .k = d_qkv[1].heads(1), .v = d_qkv[2].heads(1)}, options_);
  for (int which = 2; which >= 0; --which) {
    layers_[which].backward(tape, d_qkv[which], {.d_x = d_qkv[which]});
    d += d_qkv[which];
  }
}

void Projected::add_parameters(regard::AdamW& optimiser) const {
  for (const regard::Linear& layer : layers_) optimiser.add(layer.parameters());
}

void draw(const regard::Parameter& parameter, double size, Random& random) {
  Array values(parameter.shape());
  for (float& value : values.values) value = static_cast<float>(size * normal(random));
  parameter.assign(values);
}

std::vector<double> weights_on(const Attention& attention, int64_t heads, bool rotary, int64_t back,
                               int64_t first, int64_t end) {
  const int64_t batch = attention.input.shape[0];
  const int64_t length = attention.input.shape[1];
  std::vector<int64_t> positions(length);
  std::iota(positions.begin(), positions.end(), 0);
  const auto projected = [&](const char* name) {
    Array rows(attention.input.shape);
    regard::Linear(attention.layer.parameter(name)).forward(attention.input, rows);
    if (rotary) regard::rope(rows.heads(heads), {positions.data(), {length}}, rows.heads(heads));
    return rows;
  };
  Array q = projected("query.weight");
  Array k = projected("key.weight");
  for (int64_t& position : positions) position -= back;
  Array weights({batch, heads, length, 1});
  regard::attention_stats(
      q.heads(heads), k.heads(heads),
      {.targets = regard::ConstView(positions.data(), {length, 1}), .target_weights = weights},
      {.causal = true});
  std::vector<double> means(heads);
  for (int64_t row = 0; row < batch * heads; ++row) {
    const float* own = &weights.values[row * length];
    means[row % heads] +=
        std::accumulate(own + first, own + end, 0.0) / static_cast<double>(batch * (end - first));
  }
  return means;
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
  if (!examples.second_ids.empty()) {
    Array second(x.shape);
    embedding_.forward({examples.second_ids.data(), examples.shape}, second, {.tape = &tape_});
    x += second;
  }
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
  if (!examples.second_ids.empty()) embedding_.backward(tape_, d);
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
