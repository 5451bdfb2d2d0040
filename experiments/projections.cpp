// Separate against shared projections for queries and keys, with no mask. A shared projection makes
// the scores symmetric. Naming the token before is not a symmetric task, and naming a partner is.
#include "network.h"

namespace experiments {
namespace {

constexpr int64_t width = 32;
constexpr int64_t steps = 200;
constexpr int64_t last_step = 15 * steps;

/// Tokens 0 and 1 name each other, then 2 and 3, and so on.
Examples partner_task(Random& random) {
  Examples examples = previous_token_task(random);
  for (std::size_t token = 0; token < examples.ids.size(); ++token) {
    examples.targets[token] = examples.ids[token ^ 1U];
  }
  return examples;
}

void measure(Study& study, bool shared, bool partners, int seed) {
  Random random(seed);
  Network network = small_network(width, random);
  network.add<Projected>(width, shared, regard::AttentionOptions{}, random);
  const Task task = partners ? partner_task : previous_token_task;
  const std::string series =
      std::string(shared ? "shared" : "separate").append(partners ? ": partner" : ": previous");
  for (int64_t done = 0; done <= (study.quick() ? 4 * steps : last_step); done += steps) {
    study.record({"accuracy", "steps", series, static_cast<double>(done)}, seed,
                 network.accuracy(task, random));
    network.train(task, random, steps, 3e-3);
  }
}

}  // namespace

const char* const study_name = "projections";

void run(Study& study) {
  for (const bool partners : {false, true}) {
    for (const bool shared : {false, true}) {
      study.for_each_seed([=, &study](int seed) { measure(study, shared, partners, seed); });
    }
  }
}

void check(Study& study) {
  const auto at = [&](const char* series, double done) {
    return study.mean("accuracy", series, done);
  };
  study.claim("A shared projection learns the task more slowly than separate ones.",
              at("shared: previous", steps) < 0.98 && at("separate: previous", steps) > 0.99);
  study.control("It learns a symmetric task in full.", at("shared: partner", 4 * steps) > 0.99);
  if (study.quick()) return;
  const auto [least, most] = study.range("accuracy", "shared: previous", last_step);
  study.claim("That is no ceiling: some seeds reach 100%, and others stall.",
              most > 0.99 && least < 0.95);
}

}  // namespace experiments
