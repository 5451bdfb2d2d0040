#include "model/families/family.h"

#include "base/limits.h"
#include "layers/matrix.h"

namespace regard::model {
namespace {

std::vector<std::string> read_labels(const Settings& config) {
  const int64_t named = std::ssize(config.members("id2label"));
  std::vector<std::string> labels(named > 0 ? named : config.integer("num_labels", 1, 1 << 20, 2));
  for (std::size_t index = 0; index < labels.size(); ++index) {
    const std::string number = std::to_string(index);
    const std::string key = "id2label/" + number;
    labels[index] = !config.has(key)      ? "LABEL_" + number
                    : config.is_text(key) ? config.text(key)
                                          : config.shown(key);
  }
  return labels;
}

}  // namespace

std::string one_of(std::span<const std::string_view> names) {
  std::string text;
  for (std::size_t index = 0; index < names.size(); ++index)
    text.append(index == 0 ? "" : index + 1 == names.size() ? " or " : ", ").append(names[index]);
  return text;
}

int64_t read_size(const Settings& config, const std::string& key, std::optional<int64_t> absent) {
  return config.integer(key, 1, layers::max_width, absent);
}

int64_t read_size(const Settings& config, const std::string& common, const std::string& own,
                  std::optional<int64_t> absent) {
  return read_size(config, config.has(common) ? common : own, absent);
}

std::optional<Activation> activation_named(std::string_view name) {
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast")
    return Activation::gelu_tanh;
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "relu") return Activation::relu;
  return std::nullopt;
}

Activation read_activation(const Settings& config, const std::string& key,
                           const std::string& absent) {
  if (const auto activation = activation_named(config.text(key, absent))) return *activation;
  config.refuse_value(key, "gelu, gelu_new, gelu_pytorch_tanh, gelu_fast, silu, swish or relu");
}

StackSpec repeated(const BlockSpec& block, const Settings& config, const std::string& key,
                   std::optional<int64_t> layers) {
  return {std::vector(config.integer(key, 1, most_layers, layers), block)};
}

StackSpec alternating(const BlockSpec& full, const std::optional<BlockSpec>& sliding,
                      const Settings& config, int64_t layers,
                      const std::function<bool(int64_t layer)>& slides) {
  StackSpec stack;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string key = "layer_types/" + std::to_string(layer);
    const char* usual = sliding && slides(layer) ? "sliding_attention" : "full_attention";
    const std::string type = config.has("layer_types") ? config.text(key) : usual;
    if (type != "full_attention" && (type != "sliding_attention" || !sliding))
      config.refuse_value(key, sliding ? "full_attention or sliding_attention" : "full_attention");
    stack.blocks.push_back(type == "full_attention" ? full : *sliding);
  }
  return stack;
}

std::optional<BlockSpec> with_sliding_window(BlockSpec block, const Settings& config) {
  if (config.is_null("sliding_window")) return std::nullopt;
  block.attention.window.left = config.integer("sliding_window", 1, max_length, 4096) - 1;
  return block;
}

Class read_class(const Settings& config, const std::string& stem, const std::string& language_model,
                 Architecture& model) {
  const std::string key = "architectures/0";
  const bool causal = model.first().attention.causal;
  model.name = config.text(key, stem + (causal ? language_model : "Model"));
  if (model.name == stem + language_model || model.name == stem + "ForPreTraining") {
    model.head.task = causal ? HeadSpec::Task::next_token : HeadSpec::Task::masked_token;
    return Class::language_model;
  }
  if (model.name.starts_with(stem) && model.name.ends_with("ForSequenceClassification")) {
    model.head = {.task = HeadSpec::Task::classes, .labels = read_labels(config)};
    return Class::classifier;
  }
  for (const char* task :
       {"Model", "TextModel", "ForTokenClassification", "ForQuestionAnswering"}) {
    if (model.name == stem + task) return Class::base;
  }
  config.refuse_value(key, stem + language_model + " or " + stem + "Model");
}

void read_decoder_head(const Settings& config, Class kind, bool tied, Architecture& model) {
  model.names.push_back({"head.output.", kind == Class::classifier ? "score." : "lm_head."});
  if (kind != Class::classifier) {
    model.head.tied = config.flag("tie_word_embeddings", tied);
    return;
  }
  model.head.pooling = PoolingMode::last;
  if (config.has("pad_token_id"))
    model.head.padding_id = config.integer("pad_token_id", -1, INT32_MAX);
}

void expect_size(const Settings& metadata, const std::string& key, int64_t size) {
  if (metadata.number(key, size) != static_cast<double>(size))
    metadata.refuse_value(key, std::to_string(size));
}

double plain_gguf_epsilon(const Settings& metadata, const std::string& prefix, const Json& config) {
  const int64_t heads = config["num_attention_heads"];
  expect_size(metadata, prefix + "attention.head_count_kv", heads);
  for (const char* key : {"attention.key_length", "attention.value_length"})
    expect_size(metadata, prefix + key, config["hidden_size"].get<int64_t>() / heads);
  return metadata.number(prefix + "attention.layer_norm_epsilon");
}

}  // namespace regard::model
