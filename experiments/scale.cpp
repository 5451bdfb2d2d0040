// Why scores are divided by √D. Queries and keys are random, with unit variance, over 64 keys.
// Then a head is trained with and without the scale.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "network.h"

namespace experiments {
namespace {

constexpr int64_t length = 64;

std::vector<double> normals(Random& random, int64_t count, double size = 1) {
  std::vector<double> values(count);
  std::ranges::generate(values, [&] { return size * normal(random); });
  return values;
}

void measure(Study& study, const std::string& kind, int64_t head_dim, int seed) {
  Random random(seed);
  const std::vector<double> inputs = normals(random, 2 * length * head_dim);
  const regard::ConstView q(inputs.data(), {length, head_dim});
  const regard::ConstView k(&inputs[length * head_dim], {length, head_dim});
  const std::vector<double> additive = normals(random, head_dim, 1 / std::sqrt(head_dim));
  const regard::ConstView w(additive.data(), {head_dim});

  // With the identity as values the output is the weights, and a bias's gradient is the scores'.
  const regard::Dims square{length, length};
  std::vector<double> identity(length * length);
  const std::vector<double> zeros = identity;
  std::vector<double> weights = identity;
  std::vector<double> d_scores = identity;
  std::vector<double> state(2 * length);
  for (int64_t row = 0; row < length; ++row) identity[row * (length + 1)] = 1;
  const std::vector<double> d_out = normals(random, length * length);
  const regard::ConstView v(identity.data(), square);
  const regard::View out(weights.data(), square);
  const regard::AttentionOptions options{
      .scale = kind == "unscaled" ? std::optional(1.0) : std::nullopt,
      .bias = regard::ConstView(zeros.data(), square),
      .state = regard::View(state.data(), {length, 2})};
  const regard::BackwardInputs given{
      .out = out, .state = *options.state, .d_out = {d_out.data(), square}};
  const regard::Gradients wanted{.bias = regard::View(d_scores.data(), square)};
  if (kind == "additive") {
    regard::additive_attention(q, k, v, w, out, options);
    regard::additive_attention_backward(q, k, v, w, given, wanted, options);
  } else {
    regard::attention(q, k, v, out, options);
    regard::attention_backward(q, k, v, given, wanted, options);
  }

  double variance = 0;
  double entropy = 0;
  std::vector<double> gradients;
  for (int64_t first = 0; first < length * length; first += length) {
    double mean = 0;
    double squares = 0;
    for (const double weight : std::span(&weights[first], length)) {
      const double score = std::log(weight);  // But for a constant.
      mean += score / length;
      squares += score * score / length;
      entropy -= weight * score / length;
    }
    variance += (squares - mean * mean) / length;
    const double* row = &d_scores[first];
    gradients.push_back(std::sqrt(std::inner_product(row, row + length, row, 0.0)));
  }
  std::ranges::sort(gradients);
  for (const auto& [name, value] : {std::pair("score variance", variance),
                                    {"entropy", entropy},
                                    {"gradient of the median row", gradients[length / 2]}}) {
    study.record({name, "head size", kind, static_cast<double>(head_dim)}, seed, value);
  }
}

/// With `unit`, queries and keys start with unit variance, as the argument for the scale assumes.
/// Otherwise they start as the layers' do, with weights of size 0.02.
void train(Study& study, bool scaled, bool unit, int64_t head_dim, int seed) {
  constexpr int64_t width = 32;
  Random random(seed);
  Network network = small_network(width, random);
  regard::MultiHeadAttentionOptions options{.width = width, .heads = 1, .head_dim = head_dim};
  if (!scaled) options.scale = 1;
  const Attention& attention = network.add<Attention>(options, random);
  for (const char* name : {"query.weight", "key.weight"}) {
    if (unit) draw(attention.layer.parameter(name), 1 / std::sqrt(width), random);
  }
  network.train(previous_token_task, random, 300, 3e-3);
  const std::string series =
      std::string(scaled ? "scaled" : "unscaled").append(unit ? "" : " from small weights");
  study.record({"accuracy", "head size", series, static_cast<double>(head_dim)}, seed,
               network.accuracy(previous_token_task, random));
}

}  // namespace

const char* const study_name = "scale";

void run(Study& study) {
  for (const int64_t head_dim : {4, 16, 64, 256, 1024}) {
    for (const char* kind : {"scaled", "unscaled", "additive"}) {
      study.for_each_seed([=, &study](int seed) { measure(study, kind, head_dim, seed); });
    }
    if (study.quick() && head_dim != 4 && head_dim != 1024) continue;
    for (const auto& [scaled, unit] : {std::pair(true, true), {false, true}, {false, false}}) {
      study.for_each_seed([=, &study, scaled = scaled, unit = unit](int seed) {
        train(study, scaled, unit, head_dim, seed);
      });
    }
  }
}

void check(Study& study) {
  const auto near = [](double value, double expected) {
    return value > expected / 1.5 && value < expected * 1.5;
  };
  const auto at = [&](const char* measure, const char* kind, double size) {
    return study.mean(measure, kind, size);
  };
  study.claim("A dot product of d terms has variance d.",
              near(at("score variance", "unscaled", 16), 16) &&
                  near(at("score variance", "unscaled", 1024), 1024));
  study.claim("Unscaled, the softmax collapses onto one key.",
              at("entropy", "unscaled", 1024) < 0.3);
  const char* gradient = "gradient of the median row";
  study.claim("Its gradient is then over a hundred times smaller.",
              at(gradient, "unscaled", 1024) * 100 < at(gradient, "scaled", 1024));
  study.claim("A large head then learns worse than a scaled one.",
              at("accuracy", "unscaled", 1024) < 0.98 && at("accuracy", "scaled", 1024) > 0.98);
  study.control("A small head learns as well without the scale.",
                at("accuracy", "unscaled", 4) > 0.93);
  for (const char* kind : {"scaled", "additive"}) {
    study.claim(
        kind[0] == 's' ? "Scaled scores behave alike at every size." : "So do additive ones.",
        near(at("entropy", kind, 1024), at("entropy", kind, 4)) &&
            near(at(gradient, kind, 1024), at(gradient, kind, 4)));
  }
}

}  // namespace experiments
