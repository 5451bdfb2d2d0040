// One head against many, at the same width. Each token must name the ordered pair of the tokens one
// and three places before it.
#include <algorithm>
#include <cmath>

#include "network.h"

namespace experiments {
namespace {

constexpr int64_t symbols = 16;
constexpr int64_t length = 16;

Examples pair_task(Random& random) {
  Examples examples(32, length);
  for (int64_t token = 0; token < std::ssize(examples.ids); ++token) {
    examples.ids[token] = below(random, symbols);
    if (token % length < 3) continue;
    examples.targets[token] = examples.ids[token - 1] * symbols + examples.ids[token - 3];
  }
  return examples;
}

Network make_network(int64_t width, Random& random) {
  return Network({.vocabulary = symbols,
                  .width = width,
                  .positions = regard::Positions::learned,
                  .max_length = length},
                 symbols * symbols, random);
}

/// One head whose weights are fixed: `share` on the token before, and the rest three places back.
void measure_fixed(Study& study, double share, int seed) {
  Random random(seed);
  Array bias({length, length});
  for (int64_t at = 0; at < length * length; ++at) {
    const int64_t back = at / length - at % length;
    bias.values[at] = static_cast<float>(std::log(back == 1 ? share : back == 3 ? 1 - share : 0));
  }
  Network network = make_network(64, random);
  network.add<Projected>(64, true, regard::AttentionOptions{.scale = 0, .bias = bias}, random);
  network.train(pair_task, random, 1000, 3e-3);
  study.record({"accuracy with fixed weights", "share on the nearer", "width 64", share}, seed,
               network.accuracy(pair_task, random));
}

void measure_accuracy(Study& study, int64_t width, int64_t heads, int seed) {
  Random random(seed);
  Network network = make_network(width, random);
  const Attention& attention = network.add<Attention>(
      regard::MultiHeadAttentionOptions{
          .width = width, .heads = heads, .causal = true, .bias = false},
      random);
  network.train(pair_task, random, 1000, 3e-3);
  study.record({"accuracy", "heads", "width " + std::to_string(width), static_cast<double>(heads)},
               seed, network.accuracy(pair_task, random));
  if (heads > 1) return;
  const auto [less, more] = std::minmax({weights_on(attention, 1, false, 1, 3, length)[0],
                                         weights_on(attention, 1, false, 3, 3, length)[0]});
  study.record({"a lone head's weight", "width", "on one token", static_cast<double>(width)}, seed,
               more);
  study.record({"a lone head's weight", "width", "on the other", static_cast<double>(width)}, seed,
               less);
}

void measure_cost(Study& study, int64_t heads, int seed) {
  Random random(seed);
  const regard::MultiHeadAttention layer({.width = 512, .heads = heads, .causal = true}, random);
  Array x({1024, 512});
  for (float& value : x.values) value = static_cast<float>(normal(random));
  Array y(x.shape);
  study.record({"ms for 1024 tokens", "heads", "width 512", static_cast<double>(heads)}, seed,
               milliseconds([&] { layer.forward(x, y); }));
}

}  // namespace

const char* const study_name = "heads";

void run(Study& study) {
  for (const double share : {0.5, 0.6, 0.7, 1.0}) {
    if (study.quick() && share != 0.5 && share != 0.7) continue;
    study.for_each_seed([=, &study](int seed) { measure_fixed(study, share, seed); });
  }
  for (const int64_t heads : {1, 2, 4, 8}) {
    if (study.quick() && heads != 1 && heads != 8) continue;
    for (int seed = 1; seed <= study.seeds(); ++seed) measure_cost(study, heads, seed);
    for (const int64_t width : {8, 16, 64}) {
      if (study.quick() && (heads > 1 || width == 8)) continue;
      study.for_each_seed([=, &study](int seed) { measure_accuracy(study, width, heads, seed); });
    }
  }
}

void check(Study& study) {
  const auto accuracy = [&](const char* width, double heads) {
    return study.mean("accuracy", width, heads);
  };
  study.claim("One head learns both relations at widths 16 and 64.",
              accuracy("width 16", 1) > 0.9 && accuracy("width 64", 1) > 0.99);
  const auto weight = [&](const char* series) {
    return study.mean("a lone head's weight", series, 64);
  };
  const auto fixed = [&](double share) {
    return study.mean("accuracy with fixed weights", "width 64", share);
  };
  study.claim(
      "It reads both tokens, with unequal weights.",
      weight("on the other") > 0.2 && weight("on one token") > weight("on the other") + 0.1);
  study.claim("Fixed, unequal weights are enough.", fixed(0.7) > 0.99);
  study.control("Equal ones lose the order, and get half right.",
                std::abs(fixed(0.5) - 0.53) < 0.1);
  const auto cost = [&](double heads) {
    return study.mean("ms for 1024 tokens", "width 512", heads);
  };
  study.claim_of_time("More heads cost no more.", cost(8) < 1.25 * cost(1));
}

}  // namespace experiments
