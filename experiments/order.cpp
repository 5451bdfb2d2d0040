// Attention without a mask knows nothing of order, until positions are encoded.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "network.h"

namespace experiments {
namespace {

constexpr int64_t width = 32;
constexpr int64_t length = 16;

/// The largest difference between shuffling the input and shuffling the output.
double shuffle_effect(Network& network, Random& random) {
  std::vector<int64_t> places(length);
  std::iota(places.begin(), places.end(), 0);
  for (int64_t at = 1; at < length; ++at) std::swap(places[at], places[below(random, at + 1)]);
  Examples both(2, length);
  std::iota(both.ids.begin(), both.ids.begin() + length, 0);
  std::ranges::copy(places, both.ids.begin() + length);
  const std::vector<float> logits = network.logits(both).values;
  float largest = 0;
  for (int64_t at = 0; at < length; ++at) {
    for (int64_t symbol = 0; symbol < previous_token_symbols; ++symbol) {
      const auto of = [&](int64_t token) {
        return logits[token * previous_token_symbols + symbol];
      };
      largest = std::max(largest, std::abs(of(length + at) - of(places[at])));
    }
  }
  return largest;
}

void measure(Study& study, const std::string& encoding, int seed) {
  using regard::Positions;
  Random random(seed);
  Network network({.vocabulary = previous_token_symbols,
                   .width = width,
                   .scale = encoding == "sinusoidal" ? std::sqrt(width) : 1,
                   .positions = encoding == "learned"      ? Positions::learned
                                : encoding == "sinusoidal" ? Positions::sinusoidal
                                                           : Positions::none,
                   .max_length = encoding == "learned" ? length : 0},
                  previous_token_symbols, random);
  regard::MultiHeadAttentionOptions options{.width = width, .heads = 1};
  if (encoding == "rotary") options.rotary = regard::Rotary{};
  network.add<Attention>(options, random);
  const int64_t steps = 50;
  for (int64_t done = 0; done <= 8 * steps; done += steps) {
    const auto x = static_cast<double>(done);
    study.record({"accuracy", "steps", encoding, x}, seed,
                 network.accuracy(previous_token_task, random));
    study.record({"change from shuffling", "steps", encoding, x}, seed,
                 shuffle_effect(network, random));
    network.train(previous_token_task, random, steps, 3e-3);
  }
}

}  // namespace

const char* const study_name = "order";

void run(Study& study) {
  for (const char* encoding : {"none", "learned", "sinusoidal", "rotary"}) {
    study.for_each_seed([=, &study](int seed) { measure(study, encoding, seed); });
  }
}

void check(Study& study) {
  const auto change = [&](const char* encoding, double steps) {
    return study.mean("change from shuffling", encoding, steps);
  };
  study.control("Without positions, shuffling changes only the rounding.",
                change("none", 0) < 1e-4 && change("none", 400) < 1e-4);
  study.control("Accuracy then stays near 20%.", study.mean("accuracy", "none", 400) < 0.25);
  bool breaks = true;
  bool learns = true;
  for (const char* encoding : {"learned", "sinusoidal", "rotary"}) {
    breaks &= change(encoding, 400) > 1;
    learns &= study.mean("accuracy", encoding, 100) > 0.9;
  }
  study.claim("Each encoding breaks the symmetry.", breaks);
  study.claim("Each learns the task within 100 steps.", learns);
}

}  // namespace experiments
