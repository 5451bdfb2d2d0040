// Recall by key. Some tokens each pair a key with one of 8 values, and then as many ask for the
// value of one of those keys.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "mixers.h"

namespace experiments {
namespace {

constexpr int64_t keys = 32;
constexpr int64_t values = 8;
constexpr int64_t width = 32;
constexpr int64_t tokens_in_batch = 512;

Task recall_task(int64_t pairs) {
  return [pairs](Random& random) {
    Examples examples(tokens_in_batch / (2 * pairs), 2 * pairs);
    examples.second_ids.assign(tokens_in_batch, keys + values);  // This marks a question.
    std::vector<int64_t> unused(keys);
    std::iota(unused.begin(), unused.end(), 0);
    for (int64_t first = 0; first < tokens_in_batch; first += 2 * pairs) {
      for (int64_t at = 0; at < pairs; ++at) {
        std::swap(unused[at], unused[at + below(random, keys - at)]);
        examples.ids[first + at] = unused[at];
        examples.second_ids[first + at] = keys + below(random, values);
      }
      for (int64_t question = first + pairs; question < first + 2 * pairs; ++question) {
        const int64_t asked = first + below(random, pairs);
        examples.ids[question] = examples.ids[asked];
        examples.targets[question] = examples.second_ids[asked] - keys;
      }
    }
    return examples;
  };
}

void add_mixer(Network& network, const std::string& kind, int64_t pairs, Random& random) {
  if (kind == "gated RNN") {
    network.add<Recurrent>(width, 2 * pairs, random);
  } else if (kind.starts_with("delta rule")) {
    network.add<DeltaRule>(width, kind.ends_with("32") ? 32 : 8, random);
  } else {
    regard::MultiHeadAttentionOptions options{.width = width, .heads = 1, .causal = true};
    if (kind == "mean pooling") options.scale = 0;
    network.add<Attention>(options, random);
  }
}

/// Each gets the better of two learning rates, and is then scored on new examples.
void measure(Study& study, const std::string& kind, int64_t pairs, int seed) {
  const Task task = recall_task(pairs);
  Random random(seed);
  double best = -1;
  double accuracy = 0;
  for (const double rate : {3e-3, 1e-2}) {
    Network network({.vocabulary = keys + values + 1, .width = width, .scale = std::sqrt(width)},
                    values, random);
    add_mixer(network, kind, pairs, random);
    network.train(task, random, 1000, rate);
    if (const double tried = network.accuracy(task, random); tried > best) {
      best = tried;
      accuracy = network.accuracy(task, random);
    }
  }
  study.record({"accuracy", "pairs", kind, static_cast<double>(pairs)}, seed, accuracy);
}

}  // namespace

const char* const study_name = "recall";

void run(Study& study) {
  for (const int64_t pairs : {32, 16, 8, 4, 2, 1}) {
    if (study.quick() && pairs != 1 && pairs != 32) continue;
    for (const char* kind :
         {"attention", "mean pooling", "gated RNN", "delta rule of 8", "delta rule of 32"}) {
      study.for_each_seed([=, &study](int seed) { measure(study, kind, pairs, seed); });
    }
  }
}

void check(Study& study) {
  const auto at = [&](const char* kind, double pairs) {
    return study.mean("accuracy", kind, pairs);
  };
  study.claim("Attention recalls any of 32 pairs.", at("attention", 32) > 0.99);
  study.control("Mean pooling cannot, so the task needs selection.", at("mean pooling", 32) < 0.3);
  study.claim("A fixed state recalls less, the smaller it is.",
              at("delta rule of 32", 32) > at("delta rule of 8", 32) + 0.1 &&
                  at("delta rule of 8", 32) > at("gated RNN", 32) + 0.1);
  study.control("Each of them can carry a single pair.",
                std::min({at("mean pooling", 1), at("gated RNN", 1), at("delta rule of 8", 1),
                          at("delta rule of 32", 1)}) > 0.99);
}

}  // namespace experiments
