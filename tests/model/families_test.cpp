#include <algorithm>
#include <set>

#include "model/families/family.h"
#include "model/fingerprint.h"
#include "regard/regard.h"
#include "support/files.h"
#include "support/plain_model.h"
#include "support/random_model.h"
#include "support/targets.h"

namespace regard::test {
namespace {

std::vector<int64_t> some_ids(int64_t count) {
  std::vector<int64_t> ids(count);
  for (int64_t at = 0; at < count; ++at) ids[at] = at * at % PlainModel::vocabulary;
  return ids;
}

constexpr const model::Family* plain_families[] = {
    &model::gpt2_family,        &model::bert_family,  &model::roberta_family,
    &model::xlm_roberta_family, &model::llama_family, &model::qwen2_family};

ON_EVERY_TARGET(Families);

/// The Python tests compare these with Transformers, on one path.
TEST_P(Families, TheOthersAgreeWithThePortablePath) {
  const std::vector<int64_t> ids = some_ids(light() ? 14 : 70);
  const cpu::Path portable({&cpu::scalar_target});
  for (const char* name :
       {"Mistral", "Qwen3", "Gemma3", "DistilBert", "MPNet", "ModernBert", "T5"}) {
    const Model model = random_model(name);
    const auto run = [&] {
      const int64_t labels = std::ssize(model.info().labels);
      const Tensor out(DType::float32, labels > 0 ? Dims{2, labels}
                                                  : Dims{std::ssize(ids), model.info().vocabulary});
      labels > 0 ? model.classify(ids, std::vector<int64_t>{0, 5, std::ssize(ids)}, out)
                 : model.logits(ids, out,
                                {.source = std::span(ids).first(model.info().has_encoder ? 9 : 0)});
      return out.values();
    };
    const Values own = run();
    cpu::use_path(&portable);
    EXPECT_TRUE(near(own, run(), 2e-5)) << name;
    cpu::use_path(&GetParam().path);
  }
}

TEST_P(Families, LogitsAndEmbeddingsMatchThePlainFormulas) {
  const std::vector<int64_t> ids = some_ids(light() ? 9 : 70);
  int turn = 0;
  for (const model::Family* family : plain_families) {
    SCOPED_TRACE(family->model_type);
    const DType dtypes[] = {DType::float32, DType::bfloat16, DType::float16};
    PlainModel plain(std::string(family->model_type), dtypes[turn++ % 3]);
    const Folder folder;
    plain.save(folder / "");
    const Model model = Model::load(folder / "");
    EXPECT_TRUE(model.info().warnings.empty());
    const Tensor logits(DType::float32, {std::ssize(ids), PlainModel::vocabulary});
    model.logits(ids, logits);
    EXPECT_TRUE(near(logits.values(), plain.logits(ids), 2e-5));

    const PlainModel::Rows states = plain.states(std::span(ids).subspan(5));
    Values pooled(PlainModel::width);
    for (const Values& row : states) {
      for (int at = 0; at < PlainModel::width; ++at)
        pooled[at] += row[at] / static_cast<double>(states.size());
    }
    if (model.info().family == "llama" || model.info().family == "qwen2") pooled = states.back();
    const Tensor vectors(DType::float32, {2, PlainModel::width});
    model.embed(ids, std::vector<int64_t>{0, 5, std::ssize(ids)}, vectors);
    EXPECT_TRUE(near(vectors.narrowed(0, 1, 1).values(), pooled, 2e-5));
  }
}

TEST_P(Families, GreedyTokensMatchUnderARepetitionPenalty) {
  for (const char* family : {"gpt2", "qwen2"}) {
    PlainModel plain(family, DType::float32);
    const Folder folder;
    plain.save(folder / "");
    overwrite(folder / "generation_config.json", R"({"repetition_penalty": 2})");
    const Model model = Model::load(folder / "");
    std::vector<int64_t> ids = some_ids(3);
    Generation generation(model, ids, {.max_tokens = 6});
    while (const std::optional<int64_t> token = generation.next()) {
      const Values all = plain.logits(ids);
      Values last(all.end() - PlainModel::vocabulary, all.end());
      for (int64_t id = 0; id < PlainModel::vocabulary; ++id) {
        if (std::ranges::count(ids, id) > 0) last[id] *= last[id] > 0 ? 0.5 : 2;
      }
      EXPECT_EQ(*token, std::ranges::max_element(last) - last.begin()) << family;
      ids.push_back(*token);
    }
    EXPECT_EQ(ids.size(), 9);
  }
}

ON_EVERY_INTEGER_TARGET(QuantisedFamilies);

TEST_P(QuantisedFamilies, StayNearThePlainFormulasAndKeepATextsBitsInABatch) {
  const std::vector<int64_t> ids = some_ids(light() ? 9 : 70);
  for (const model::Family* family : plain_families) {
    PlainModel plain(std::string(family->model_type), DType::bfloat16);
    const Folder folder;
    plain.save(folder / "");
    const Values exact = plain.logits(ids);
    for (const auto& [how, bound] : {std::pair(Quantize::int8, 0.04), {Quantize::int4, 0.3}}) {
      const Model model = Model::load(folder / "", {.quantize = how});
      const Tensor logits(DType::float32, {std::ssize(ids), PlainModel::vocabulary});
      model.logits(ids, logits);
      const Values own = logits.values();
      double errors = 0;
      double squares = 0;
      for (std::size_t at = 0; at < own.size(); ++at) {
        errors += (own[at] - exact[at]) * (own[at] - exact[at]);
        squares += exact[at] * exact[at];
      }
      EXPECT_LT(errors, bound * bound * squares) << family->model_type;

      const Tensor both(DType::float32, {2, PlainModel::width});
      const Tensor alone(DType::float32, {1, PlainModel::width});
      model.embed(ids, std::vector<int64_t>{0, 3, std::ssize(ids)}, both);
      model.embed(std::span(ids).first(3), std::vector<int64_t>{0, 3}, alone);
      EXPECT_TRUE(identical(both.narrowed(0, 0, 1).values(), alone.values()));
    }
  }
}

TEST(ModelSettings, AnUnknownKeyIsNamedAndARefusedOneThrows) {
  PlainModel plain("bert", DType::float32);
  const Folder folder;
  plain.save(folder / "", R"(, "sharpness": 2, "is_decoder": false)");
  const std::vector<std::string> warnings = Model::load(folder / "").info().warnings;
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(warnings[0].ends_with("\"sharpness\"")) << warnings[0];
  plain.save(folder / "", R"(, "is_decoder": true)");
  EXPECT_THROW(Model::load(folder / ""), std::invalid_argument);
}

TEST(Fingerprint, FollowsEachLayersOwnSpec) {
  const model::Architecture alike{.stack = {.blocks = {{}, {}}}};
  const auto with = [&](int layer, void (*change)(layers::BlockSpec&)) {
    model::Architecture changed = alike;
    change(changed.stack.blocks[layer]);
    return model::fingerprint_of(changed, 1, DType::float32, "");
  };
  std::set<std::string> prints{with(0, [](layers::BlockSpec&) {})};
  for (const int layer : {0, 1}) {
    prints.insert(with(layer, [](layers::BlockSpec& block) { block.attention.window.left = 8; }));
    prints.insert(with(layer, [](layers::BlockSpec& block) { block.norm.epsilon = 0.5; }));
    prints.insert(with(layer, [](layers::BlockSpec& block) {
      block.attention.rotary = Rotary{.frequencies = {0.5}};
    }));
  }
  EXPECT_EQ(prints.size(), 7);
}

}  // namespace
}  // namespace regard::test
