#include "support/random_model.h"

#include "base/files/safetensors.h"
#include "model/network.h"
#include "support/tensor.h"

namespace regard::test {
namespace {

std::string random_config(const std::string& stem, int head_dim) {
  const std::string sizes =
      R"("hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, )";
  const std::string common =
      sizes + R"("intermediate_size": 40, "max_position_embeddings": 4000, )";
  const std::string decoder =
      common + R"("num_key_value_heads": 2, "head_dim": )" + std::to_string(head_dim) + ", ";
  const std::map<std::string, std::string> settings{
      {"Llama", decoder + R"("model_type": "llama")"},
      {"Mistral", decoder + R"("model_type": "mistral", "sliding_window": 9)"},
      {"Qwen3",
       decoder + R"("model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 2})"},
      {"Gemma3",
       decoder +
           R"("model_type": "gemma3_text", "sliding_window": 9, "sliding_window_pattern": 2)"},
      {"DistilBert", sizes + R"("model_type": "distilbert", "hidden_dim": 40)"},
      {"MPNet", common + R"("model_type": "mpnet")"},
      {"ModernBert", common + R"("model_type": "modernbert", "local_attention": 8)"},
      {"T5",
       sizes + R"("model_type": "t5", "d_ff": 40, "d_kv": 8, "feed_forward_proj": "gated-gelu")"}};
  const char* task = stem == "T5"                             ? "ForConditionalGeneration"
                     : settings.at(stem).starts_with(decoder) ? "ForCausalLM"
                                                              : "ForSequenceClassification";
  return R"({"vocab_size": 61, "architectures": [")" + stem + task + R"("], )" + settings.at(stem) +
         "}";
}

}  // namespace

void write_random_model(const Folder& folder, const std::string& stem, int head_dim) {
  overwrite(folder / "config.json", random_config(stem, head_dim));
  model::Architecture architecture =
      model::read_architecture(Settings::read(Checker(""), folder / "config.json"));
  architecture.head.tied = false;  // A tied one would repeat its input.
  layers::WeightSet set(layers::all_of(formats::float32));
  const model::Network network(architecture, set);
  std::vector<TensorInfo> tensors;
  for (const layers::Weights& weights : set.all()) {
    const auto naming = std::ranges::find_if(architecture.names, [&](const model::Naming& each) {
      return model::their_name(each, weights.name()).has_value();
    });
    Dims shape = weights.shape();
    shape[0] *= naming->parts;
    if (naming->part == 0)
      tensors.push_back({*model::their_name(*naming, weights.name()), DType::float32, shape});
  }
  SafetensorsWriter file(folder / "model.safetensors", {}, tensors);
  Random random(0);
  for (const TensorInfo& tensor : tensors) {
    std::vector<float> values(element_count(tensor.shape));
    for (float& value : values) value = static_cast<float>(random.normal() / 3);
    file.write(std::as_bytes(std::span(values)));
  }
  file.commit();
}

Model random_model(const std::string& stem, const LoadOptions& options, int head_dim) {
  const Folder folder;
  write_random_model(folder, stem, head_dim);
  return Model::load(folder / "", options);
}

}  // namespace regard::test
