// One head against many, at the same width. Each token must name the ordered pair of the tokens one
// and three places before it.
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

void measure_accuracy(Study& study, int64_t width, int64_t heads, int seed) {
  Random random(seed);
  Network network({.vocabulary = symbols,
                   .width = width,
                   .positions = regard::Positions::learned,
                   .max_length = length},
                  symbols * symbols, random);
  network.add<Attention>(
      regard::MultiHeadAttentionOptions{.width = width, .heads = heads, .causal = true}, random);
  network.train(pair_task, random, 1000, 3e-3);
  study.record({"accuracy", "heads", "width " + std::to_string(width), static_cast<double>(heads)},
               seed, network.accuracy(pair_task, random));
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
  for (const int64_t heads : {1, 2, 4, 8}) {
    if (study.quick() && heads != 1 && heads != 8) continue;
    for (int seed = 1; seed <= study.seeds(); ++seed) measure_cost(study, heads, seed);
    for (const int64_t width : {8, 16, 64}) {
      if (study.quick() && heads > 1 && width > 8) continue;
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
  study.claim("At width 8 many tiny heads do worse.",
              accuracy("width 8", 8) < accuracy("width 8", 1));
  const auto cost = [&](double heads) {
    return study.mean("ms for 1024 tokens", "width 512", heads);
  };
  study.claim_of_time("More heads cost no more.", cost(8) < 1.25 * cost(1));
}

}  // namespace experiments
