#include <cmath>
#include <numeric>

#include "regard/regard.h"
#include "support/errors.h"
#include "support/random_model.h"
#include "support/targets.h"
#include "support/tensor.h"

namespace regard::test {
namespace {

using Ids = std::vector<int64_t>;

Ids random_ids(Random& random, int64_t count) {
  Ids ids(count);
  for (int64_t& id : ids) id = random.between(0, 60);
  return ids;
}

/// The logits of all of `ids`, read in parts of these sizes in turn.
std::vector<float> logits_in_parts(const Model& model, DType dtype, const Ids& ids,
                                   const Ids& sizes) {
  KVCache cache(model.cache_options(dtype));
  cache.new_sequence();
  const int64_t vocabulary = model.info().vocabulary;
  std::vector<float> logits(ids.size() * vocabulary);
  for (int64_t first = 0, turn = 0; first < std::ssize(ids); ++turn) {
    const int64_t count = std::min(sizes[turn % sizes.size()], std::ssize(ids) - first);
    model.logits(std::span(ids).subspan(first, count),
                 View(&logits[first * vocabulary], {count, vocabulary}), {.cache = &cache});
    first += count;
  }
  return logits;
}

ON_EVERY_TARGET(Invariance);

TEST_P(Invariance, ATokenHasTheSameBitsInAPromptAndDecoded) {
  Random random(1);
  const struct {
    const char* stem;
    int head_dim;
    DType cache;
    int64_t length;  // The first passes two chunks of keys.
  } cases[] = {{"Llama", 16, DType::float32, light() ? 70 : 1100},
               {"Gemma3", 80, DType::float16, light() ? 20 : 600},
               {"Qwen3", 144, DType::int8, light() ? 12 : 140},
               {"Mistral", 22, DType::bfloat16, light() ? 20 : 140}};
  for (const auto& [stem, head_dim, cache, length] : cases) {
    const Model model = random_model(stem, {}, head_dim);
    const Ids ids = random_ids(random, length);
    EXPECT_TRUE(logits_in_parts(model, cache, ids, {length}) ==
                logits_in_parts(model, cache, ids, {1, 1, 2, 3, 1, 4, 5, 1, 37}))
        << stem;
  }
}

ON_EVERY_INTEGER_TARGET(QuantisedInvariance);

TEST_P(QuantisedInvariance, ATokenHasTheSameBitsInAPromptAndDecoded) {
  Random random(2);
  const Ids ids = random_ids(random, light() ? 20 : 300);
  for (const Quantize how : {Quantize::int8, Quantize::int4}) {
    const Model model = random_model("Llama", {.quantize = how}, 80);
    EXPECT_TRUE(logits_in_parts(model, DType::float16, ids, {std::ssize(ids)}) ==
                logits_in_parts(model, DType::float16, ids, {1, 2, 3, 4, 5, 13}));
  }
}

struct Outcome {
  Ids tokens;
  std::vector<float> logprobs;
  std::optional<FinishReason> finish;
  int64_t cached_tokens = 0;

  void take(const EngineEvent& event) {
    EXPECT_FALSE(finish);
    if (event.token) tokens.push_back(*event.token);
    for (const TokenLogprob& each : event.logprobs) logprobs.push_back(each.logprob);
    finish = event.finish;
    cached_tokens = event.cached_tokens;
  }
};

std::map<int64_t, Outcome> run_all(Engine& engine) {
  std::map<int64_t, Outcome> outcomes;
  while (engine.busy()) {
    for (const EngineEvent& event : engine.step()) outcomes[event.request].take(event);
  }
  return outcomes;
}

Outcome alone(const Model& model, const Ids& prompt, const RequestOptions& options) {
  Engine engine(model, {.drafts = false});
  engine.submit(prompt, options);
  return run_all(engine).at(0);
}

/// Of one page in all the layers of a random model.
int64_t page_bytes(const Model& model) {
  Engine engine(model);
  engine.submit(Ids{1}, {.max_tokens = 2});
  engine.step();
  return engine.status().cache_bytes;
}

struct Arrival {
  Ids prompt;
  RequestOptions options;
  Outcome outcome{};
  bool ended_early = false;
};

/// Prompts begin alike, and a bias makes the text repeat itself, so that drafts are often right.
Arrival random_arrival(Random& random, const Ids& shared) {
  Ids prompt(shared.begin(), shared.begin() + random.between(0, std::ssize(shared)));
  for (const int64_t id : random_ids(random, random.between(1, 30))) prompt.push_back(id);
  RequestOptions options{.max_tokens = random.between(0, 120),
                         .temperature = random.between(0, 1) == 0 ? 0 : 0.7,
                         .seed = random.between(0, 1000),
                         .stop_tokens = Ids{random.between(0, 200)},
                         .logprobs = 1};
  if (random.between(0, 1) == 0) options.logit_bias = {{3, 9}, {4, 8}};
  if (random.between(0, 3) == 0) options.frequency_penalty = 0.05;
  return {prompt, options};
}

/// Random arrivals and early ends, under a budget that holds only a few requests.
EngineStatus run_under_load(const Model& model, Random& random, std::vector<Arrival>& arrivals) {
  const int64_t budget = page_bytes(model) * random.between(2, 12);
  Engine engine(model, {.cache_bytes = budget, .max_running = random.between(2, 8)});
  for (std::size_t arrived = 0; arrived < arrivals.size() || engine.busy();) {
    while (arrived < arrivals.size() && random.between(0, 5) == 0) {
      EXPECT_EQ(engine.submit(arrivals[arrived].prompt, arrivals[arrived].options), arrived);
      ++arrived;
    }
    if (arrived > 0 && random.between(0, 60) == 0) {
      const int64_t id = random.between(0, static_cast<int64_t>(arrived) - 1);
      random.between(0, 1) == 0 ? engine.cancel(id) : engine.finish(id);
      arrivals[id].ended_early = !arrivals[id].outcome.finish;
    }
    for (const EngineEvent& event : engine.step()) {
      EXPECT_FALSE(arrivals[event.request].ended_early);
      arrivals[event.request].outcome.take(event);
    }
    EXPECT_TRUE(engine.status().cache_bytes <= budget || engine.status().running == 1);
  }
  engine.forget_prefixes();
  EXPECT_EQ(engine.status().cache_bytes, 0);
  return engine.status();
}

TEST(Engine, GivesEachRequestTheTokensThatItGetsAlone) {
  Random random(3);
  const Model models[] = {random_model("Llama"), random_model("Gemma3"), random_model("T5"),
                          random_model("Qwen3", {.quantize = Quantize::int8})};
  EngineStatus all;
  int64_t cached = 0;
  for (int round = 0; round < (light_effort() ? 3 : 40); ++round) {
    const Model& model = models[round % 4];
    const Ids shared = random_ids(random, light_effort() ? 70 : 300);
    std::vector<Arrival> arrivals(light_effort() ? 4 : 14);
    for (Arrival& each : arrivals) each = random_arrival(random, shared);
    const EngineStatus status = run_under_load(model, random, arrivals);
    all.set_aside += status.set_aside;
    all.drafted += status.drafted;
    all.drafts_accepted += status.drafts_accepted;
    for (const auto& [prompt, options, outcome, ended_early] : arrivals) {
      Outcome expected = alone(model, prompt, options);
      if (ended_early) {
        expected.tokens.resize(outcome.tokens.size());
        expected.logprobs.resize(outcome.logprobs.size());
        expected.finish.reset();
      }
      ASSERT_EQ(outcome.tokens, expected.tokens) << round;
      ASSERT_EQ(outcome.logprobs, expected.logprobs) << round;
      ASSERT_EQ(outcome.finish, expected.finish) << round;
      cached += outcome.cached_tokens;
    }
  }
  if (light_effort()) return;
  EXPECT_GT(all.set_aside, 10);
  EXPECT_GT(all.drafts_accepted, 1000);
  EXPECT_GT(all.drafted - all.drafts_accepted, 1000);
  EXPECT_GT(cached, 1000);
}

/// Past 1,024 tokens, a quantised model's prompt attends in int8, and the tokens that it makes do
/// not.
TEST(Engine, GivesLongPromptsOfAQuantisedModelTheTokensThatTheyGetAlone) {
  Random random(5);
  const Model model = random_model("Llama", {.quantize = Quantize::int8}, 32);
  const RequestOptions options{
      .max_tokens = light_effort() ? 9 : 150, .stop_tokens = Ids{}, .logprobs = 1};
  const Ids first = random_ids(random, 1090);
  Engine engine(model, {.cache_bytes = 22 * page_bytes(model)});
  engine.submit(first, options);
  Ids turn = first;  // The next turn of a chat.
  std::ranges::copy(run_all(engine).at(0).tokens, std::back_inserter(turn));
  std::vector<Ids> prompts{turn};
  if (!light_effort()) {
    for (const int64_t length : {1015, 1060, 1085})
      prompts.emplace_back(first.begin(), first.begin() + length);
  }
  for (const Ids& prompt : prompts) engine.submit(prompt, options);
  const std::map<int64_t, Outcome> outcomes = run_all(engine);
  EXPECT_EQ(outcomes.at(1).cached_tokens, 1090);
  for (const auto& [id, outcome] : outcomes)
    EXPECT_EQ(outcome.logprobs, alone(model, prompts[id - 1], options).logprobs) << id;
  EXPECT_TRUE(light_effort() || engine.status().set_aside > 0);
}

TEST(Engine, KeepsAttentionExactWhereKeysHaveNormsOfTheirOwn) {
  Random random(6);
  Engine engine(random_model("Qwen3", {.quantize = Quantize::int8}, 32));
  Ids turn = random_ids(random, 1030);
  engine.submit(turn, {.max_tokens = 5, .stop_tokens = Ids{}});
  std::ranges::copy(run_all(engine).at(0).tokens, std::back_inserter(turn));
  engine.submit(turn, {.max_tokens = 1});
  EXPECT_EQ(run_all(engine).at(1).cached_tokens, 1034);
}

TEST(Engine, ReadsACommonPrefixOnceAndKeepsIt) {
  Random random(4);
  for (const char* stem : {"Llama", "Gemma3"}) {
    const Model model = random_model(stem);
    Engine engine(model);
    Ids prompt = random_ids(random, 129);
    for (int copy = 0; copy < 3; ++copy) engine.submit(prompt, {.max_tokens = 70});
    const std::map<int64_t, Outcome> together = run_all(engine);
    EXPECT_EQ(together.at(0).cached_tokens, 0);
    EXPECT_EQ(together.at(2).cached_tokens, 128);
    EXPECT_LE(engine.status().cache_bytes, 5 * page_bytes(model));
    prompt[100] = (prompt[100] + 1) % 61;
    engine.submit(prompt, {.max_tokens = 1});
    EXPECT_EQ(run_all(engine).at(3).cached_tokens, 100) << stem;
  }
}

TEST(Engine, ReadsALongPromptBetweenOtherRequestsTokensAndFreesItWhenCancelled) {
  Random random(5);
  Engine engine(random_model("Mistral"));
  engine.submit(Ids{1}, {.stop_tokens = Ids{}});
  engine.step();
  engine.step();
  const int64_t before = engine.status().cache_bytes;
  const int64_t reader = engine.submit(random_ids(random, 3000));
  for (int step = 0; step < 2; ++step) {
    const std::vector<EngineEvent> events = engine.step();
    ASSERT_EQ(events.size(), 1);
    EXPECT_EQ(events[0].request, 0);
  }
  EXPECT_GT(engine.status().cache_bytes, before);
  engine.cancel(reader);
  EXPECT_EQ(engine.status().cache_bytes, before);
}

TEST(Engine, AppliesBiasAndPenaltiesAndReportsTheModelsOwnLogProbabilities) {
  const Model model = random_model("Llama");
  Ids ids{5, 6, 7};
  const Outcome outcome = alone(model, ids,
                                {.max_tokens = 12,
                                 .stop_tokens = Ids{},
                                 .logit_bias = {{6, 7}},
                                 .repetition_penalty = 1.25,
                                 .presence_penalty = -1,
                                 .frequency_penalty = 0.75,
                                 .logprobs = 2});
  ASSERT_EQ(outcome.logprobs.size(), 12 * 3);
  EXPECT_EQ(outcome.finish, FinishReason::length);
  for (std::size_t at = 0; at < 12; ++at) {
    std::vector<float> own(61);
    model.logits(ids, View(own.data(), {1, 61}));
    Values logits(own.begin(), own.end());
    logits[6] += 7;
    double total = 0;
    for (int64_t id = 0; id < 61; ++id) {
      total += std::exp(own[id]);
      if (std::ranges::count(ids, id) > 0) logits[id] *= logits[id] > 0 ? 0.8 : 1.25;
      const auto times = static_cast<double>(std::count(ids.begin() + 3, ids.end(), id));
      if (times > 0) logits[id] -= 0.75 * times - 1;
    }
    ids.push_back(std::ranges::max_element(logits) - logits.begin());
    ASSERT_EQ(outcome.tokens[at], ids.back());
    EXPECT_NEAR(outcome.logprobs[3 * at], own[ids.back()] - std::log(total), 1e-4);
    std::ranges::sort(own, std::greater());
    EXPECT_NEAR(outcome.logprobs[3 * at + 2], own[1] - std::log(total), 1e-4);
  }
}

TEST(Engine, MinPKeepsTheTokensThatAreLikelyEnough) {
  const Model model = random_model("Llama");
  for (const double min_p : {0.0, 0.5}) {
    const Outcome outcome = alone(model, {1},
                                  {.max_tokens = 40,
                                   .temperature = 1,
                                   .seed = 1,
                                   .stop_tokens = Ids{},
                                   .min_p = min_p,
                                   .logprobs = 1});
    double least = 1;
    for (std::size_t at = 0; at < 80; at += 2)
      least = std::min<double>(least, std::exp(outcome.logprobs[at] - outcome.logprobs[at + 1]));
    EXPECT_EQ(least >= 0.5, min_p > 0);
    EXPECT_LT(least, 1);
  }
}

TEST(Engine, AConstraintHoldsTheTokensAndItsErrorEndsOnlyItsRequest) {
  Engine engine(random_model("Llama"));
  std::size_t calls = 0;
  engine.submit(Ids{1}, {.stop_tokens = Ids{},
                         .constraint = [&](auto made, std::span<std::uint32_t> allowed) {
                           EXPECT_EQ(made.size(), calls++);
                           if (made.size() < 20) allowed[made.size() % 2] = 1 << 3;
                         }});
  engine.submit(Ids{1}, {.constraint = [](auto, auto) { throw std::runtime_error("mine"); }});
  const std::vector<EngineEvent> first = engine.step();
  ASSERT_EQ(first.size(), 2);
  EXPECT_EQ(first[1].finish, FinishReason::error);
  EXPECT_THROW(std::rethrow_exception(first[1].error), std::runtime_error);
  const Outcome rest = run_all(engine).at(0);
  ASSERT_EQ(rest.tokens.size(), 19);
  for (std::size_t at = 0; at < 19; ++at) EXPECT_EQ(rest.tokens[at], at % 2 == 0 ? 35 : 3);
  EXPECT_EQ(rest.finish, FinishReason::stop);
  EXPECT_GT(engine.status().drafts_accepted, 5);
}

TEST(Engine, RefusesByNameAndStaysIdle) {
  const Model model = random_model("Llama");
  Engine engine(model);
  const auto refused = [&](const Ids& prompt, const RequestOptions& options, const char* word) {
    const std::string message = refusal([&] { engine.submit(prompt, options); });
    EXPECT_NE(message.find(word), std::string::npos) << message;
  };
  refused({}, {}, "no tokens");
  refused({61}, {}, "token id");
  refused(Ids(4001), {}, "window");
  refused({1}, {.min_p = 2}, "min_p");
  refused({1}, {.logit_bias = {{61, 1}}}, "logit_bias");
  refused({1}, {.repetition_penalty = 0}, "repetition_penalty");
  refused({1}, {.presence_penalty = NAN}, "presence_penalty");
  refused({1}, {.logprobs = -1}, "logprobs");
  EXPECT_FALSE(engine.busy());
  EXPECT_TRUE(engine.step().empty());
  EXPECT_THROW(Engine(model, {.max_running = 0}), std::invalid_argument);
  EXPECT_THROW(Engine(random_model("MPNet")), std::invalid_argument);
}

TEST(Generation, LeavesTheCallersCacheNoFurtherThanTheTokensGiven) {
  const Model model = random_model("Llama");
  KVCache cache(model.cache_options());
  const Ids prompt(20, 7);
  const Ids expected = alone(model, prompt, {.max_tokens = 60, .stop_tokens = Ids{}}).tokens;
  Generation generation(model, prompt,
                        {.stop_tokens = Ids{}, .cache = &cache, .sequence = cache.new_sequence()});
  Generation drafting(model, prompt, {.stop_tokens = Ids{}});
  EXPECT_EQ(generation.read_prompt(), 0);
  EXPECT_EQ(generation.read_prompt(), 0);
  for (int64_t at = 0; at < 60; ++at) {
    EXPECT_EQ(generation.next(), expected[at]);
    EXPECT_EQ(drafting.next(), expected[at]);
    EXPECT_EQ(cache.length(0), 20 + at);
  }
}

}  // namespace
}  // namespace regard::test
