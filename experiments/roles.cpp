// Roles emerge. Two layers of attention learn to continue sequences that repeat with an unknown
// period, which they can do by looking up what followed the same token before.
#include <algorithm>
#include <numeric>

#include "network.h"

namespace experiments {
namespace {

constexpr int64_t symbols = 48;
constexpr int64_t batch = 16;
constexpr int64_t length = 40;
constexpr int64_t width = 64;
constexpr int64_t heads = 2;
constexpr int64_t probe_period = 14;

/// A period of 0 stands for a random one in each sequence.
Examples repeats(Random& random, int64_t given_period) {
  Examples examples(batch, length);
  std::vector<int64_t> cycle(symbols);
  std::iota(cycle.begin(), cycle.end(), 0);
  for (int64_t first = 0; first < batch * length; first += length) {
    const int64_t period = given_period > 0 ? given_period : 6 + below(random, 18);
    for (int64_t at = 0; at < period; ++at)
      std::swap(cycle[at], cycle[at + below(random, symbols - at)]);
    for (int64_t time = 0; time < length; ++time) {
      examples.ids[first + time] = cycle[time % period];
      if (time >= period) examples.targets[first + time] = cycle[(time + 1) % period];
    }
  }
  return examples;
}

/// Each head's mean weight on the token `back` places before, over the second period.
std::vector<double> probe(const Attention& attention, int64_t back) {
  return weights_on(attention, heads, true, back, probe_period, 2 * probe_period);
}

double best_weight(const Attention& attention, int64_t back) {
  return std::ranges::max(probe(attention, back));
}

/// Runs `look` while one head's values are 0.
void without_head(const Attention& attention, int64_t head, const std::function<void()>& look) {
  const regard::Parameter values = attention.layer.parameter("value.weight");
  Array whole(values.shape());
  values.read(whole);
  Array cut = whole;
  std::fill_n(&cut.values[head * width / heads * width], width / heads * width, 0.0F);
  values.assign(cut);
  look();
  values.assign(whole);
}

void measure(Study& study, int seed) {
  Random random(seed);
  Network network({.vocabulary = symbols, .width = width}, symbols, random);
  const regard::MultiHeadAttentionOptions options{
      .width = width, .heads = heads, .causal = true, .rotary = regard::Rotary{}, .bias = false};
  const Attention& first = network.add<Attention>(options, random);
  const Attention& second = network.add<Attention>(options, random);
  const Task task = [](Random& from) { return repeats(from, 0); };
  const int64_t steps = 50;
  for (int64_t done = 0; done <= (study.quick() ? 9 : 16) * steps; done += steps) {
    const auto record = [&](const char* series, double value) {
      study.record({"score", "steps", series, static_cast<double>(done)}, seed, value);
    };
    record("accuracy", network.accuracy(task, random));
    network.logits(repeats(random, probe_period));
    record("previous token in layer 0", best_weight(first, 1));
    record("induction in layer 1", best_weight(second, probe_period - 1));
    network.train(task, random, steps, 2e-3);
  }

  // The first layer's heads are taken out in turn, from the one that reads the previous token most.
  const std::vector<double> previous =
      (network.logits(repeats(random, probe_period)), probe(first, 1));
  std::vector<int64_t> order(heads);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](int64_t head) { return previous[head]; });
  for (int64_t rank = 0; rank < heads; ++rank) {
    const auto record = [&](const char* series, double value) {
      study.record({"score without a head", "its rank", series, static_cast<double>(rank + 1)},
                   seed, value);
    };
    record("its previous-token score", previous[order[rank]]);
    without_head(first, order[rank], [&] {
      record("accuracy", network.accuracy(task, random));
      network.logits(repeats(random, probe_period));
      record("induction in layer 1", best_weight(second, probe_period - 1));
    });
  }
}

}  // namespace

const char* const study_name = "roles";

void run(Study& study) {
  study.for_each_seed([&study](int seed) { measure(study, seed); });
}

void check(Study& study) {
  const auto at = [&](const char* series, double steps) {
    return study.mean("score", series, steps);
  };
  const char* previous = "previous token in layer 0";
  const char* induction = "induction in layer 1";
  study.claim("Little happens at first.", at("accuracy", 200) < 0.2 && at(induction, 200) < 0.2);
  study.claim("Then accuracy jumps.", at("accuracy", 450) > 0.9);
  study.claim("A head of the first layer starts to read the previous token.",
              at(previous, 450) > 0.4 && at(previous, 450) > 2 * at(previous, 200));
  study.claim("One of the second reads the token after the last occurrence.",
              at(induction, 450) > 0.4);
  const auto without = [&](const char* series, double rank) {
    return study.mean("score without a head", series, rank);
  };
  study.claim("Without the head that reads the previous token most, induction and accuracy fall.",
              without(induction, 1) < 0.7 * at(induction, 450) && without("accuracy", 1) < 0.75);
  study.control("Taking out the other head costs less.",
                without("accuracy", 2) > without("accuracy", 1) &&
                    without(induction, 2) > without(induction, 1));
}

}  // namespace experiments
