#include <numeric>

#include "regard/regard.h"
#include "support/errors.h"
#include "support/files.h"
#include "support/targets.h"
#include "support/tensor.h"

namespace regard::test {
namespace {

TrainerOptions tiny_decoder() {
  return {.vocabulary = 7,
          .width = 16,
          .layers = 1,
          .heads = 2,
          .max_length = 40,
          .metadata = {{"a", "é"}}};
}

/// Rows that count upwards, modulo 7.
Tensor counting(int64_t rows, int64_t length) {
  int next = 0;
  return {DType::int32, {rows, length}, [&] { return next++ % 7; }};
}

TEST(Training, AResumedRunHasTheBitsOfAnUnbrokenOneAtAnyThreadCount) {
  const Folder folder;
  TrainerOptions options = tiny_decoder();
  options.width = light_effort() ? 32 : 128;
  const Tensor batch = counting(light_effort() ? 4 : 16, 41);
  Trainer unbroken(options);
  unbroken.step(batch, 0.01, &serial_executor());
  unbroken.save(folder / "early");
  unbroken.step(batch, 0.01, &serial_executor());
  unbroken.save(folder / "unbroken");

  Trainer resumed = Trainer::load(folder / "early");
  EXPECT_EQ(resumed.options().metadata, options.metadata);
  resumed.step(batch, 0.01);
  resumed.save(folder / "resumed");
  EXPECT_TRUE(contents(folder / "resumed") == contents(folder / "unbroken"));
}

TEST(Training, TheSavedModelGeneratesWhatWasLearned) {
  const Folder folder;
  Trainer trainer(tiny_decoder());
  for (int step = 0; step < 25; ++step) trainer.step(counting(2, 10), 0.03);
  EXPECT_LT(trainer.loss(counting(2, 10)), 0.3);
  trainer.save_model(folder / "");

  const Model model = Model::load(folder / "");
  KVCache cache(model.cache_options());
  const int64_t prompt[] = {1, 2};
  Generation generation(model, prompt,
                        {.stop_tokens = {{0}}, .cache = &cache, .sequence = cache.new_sequence()});
  std::vector<int64_t> made;
  while (const std::optional<int64_t> token = generation.next()) made.push_back(*token);
  EXPECT_EQ(made, (std::vector<int64_t>{3, 4, 5, 6}));

  const std::vector<int64_t> too_many(35);
  EXPECT_EQ(refusal([&] { Generation(model, too_many, {.cache = &cache}); }),
            "generate: the input has 41 tokens, expected at most the model's window of 40");
  EXPECT_EQ(cache.length(0), 6);
}

TEST(Training, SamplingDrawsEachTokenAsOftenAsItsProbability) {
  const Folder folder;
  Trainer(tiny_decoder()).save_model(folder / "");
  const Model model = Model::load(folder / "");
  const int64_t prompt[] = {3};
  const Tensor logits(DType::float32, {1, 7});
  model.logits(prompt, logits);
  Values shares = logits.values();
  Values sorted = shares;
  std::ranges::sort(sorted);
  for (double& share : shares) share = share < sorted[3] ? 0 : std::exp(share / 0.7);
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);

  const int draws = light_effort() ? 100 : 4000;
  Values counts(7);
  for (int seed = 0; seed < draws; ++seed) {
    ++counts[Generation(model, prompt, {.temperature = 0.7, .top_k = 4, .seed = seed})
                 .next()
                 .value_or(0)];
  }
  for (std::size_t token = 0; token < 7; ++token) {
    const double expected = draws * shares[token] / total;
    EXPECT_NEAR(counts[token], expected, 4 * std::sqrt(expected));
  }
}

TEST(Training, ABadBatchChangesNothing) {
  Trainer trainer(tiny_decoder());
  const double before = trainer.loss(counting(1, 9));
  EXPECT_NE(refusal([&] { trainer.step(Tensor(DType::int64, {1, 9}, 7), 0.1); }), "no error");
  EXPECT_NE(refusal([&] { trainer.step(counting(1, 42), 0.1); }), "no error");
  EXPECT_NE(refusal([&] { trainer.step(counting(1, 9), nan); }), "no error");
  EXPECT_EQ(trainer.step(counting(1, 9), 0.1), before);
  EXPECT_EQ(trainer.steps(), 1);
}

TEST(Checkpoint, OfVersion1OpensWhole) {
  const Folder folder;
  const std::filesystem::path kept = REGARD_TEST_DATA "/trained-v1";
  const Trainer trainer = Trainer::load(kept / "checkpoint.safetensors");
  EXPECT_EQ(trainer.steps(), 30);
  trainer.save_model(folder / "");
  trainer.save(folder / "again");
  EXPECT_TRUE(contents(folder / "model.safetensors") == contents(kept / "model.safetensors"));
  EXPECT_TRUE(contents(folder / "again") == contents(kept / "checkpoint.safetensors"));
}

TEST(Checkpoint, ThatIsCutAlteredOrForeignIsRefused) {
  const Folder folder;
  Trainer(tiny_decoder()).save(folder / "whole");
  const std::string whole = contents(folder / "whole");
  std::string altered = whole;
  altered[whole.size() - 100] ^= 1;
  for (const std::string& bytes : {whole.substr(0, whole.size() - 1), altered, with_header("{}")}) {
    overwrite(folder / "bad", bytes);
    EXPECT_NE(refusal([&] { Trainer::load(folder / "bad"); }).find("bad"), std::string::npos);
  }
}

}  // namespace
}  // namespace regard::test
