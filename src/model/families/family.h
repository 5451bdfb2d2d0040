// What a family's file provides, and what it may use.
#pragma once

#include "base/files/json.h"
#include "model/families/architecture.h"

namespace regard::model {

/// How a GGUF file stands for a family's config.json.
struct GgufForm {
  /// Empty if it has no such files.
  std::string_view architecture{};
  /// Adds what is the family's own to the sizes that all have. Keys begin with `prefix`.
  void (*complete)(const Settings& metadata, const std::string& prefix, Json& config) = nullptr;
  /// The rows of the queries and keys have the two of each rotary pair side by side.
  bool pairs_rows = false;
  /// Among families of one architecture, it takes the files that have this key.
  std::string_view sign{};
};

struct Family {
  std::string_view model_type;
  /// Of config.json, beside `config_keys`.
  const KnownKeys* keys;
  /// Fills in what config.json says. Sizes are checked afterwards.
  Architecture (*read)(const Settings& config);
  /// The class of its tokenizer in Transformers, where the files name none.
  std::string_view tokenizer;
  GgufForm gguf{};
};

extern const Family gpt2_family, llama_family, mistral_family, qwen2_family, qwen3_family,
    gemma3_text_family, gemma3_family;
extern const Family bert_family, roberta_family, xlm_roberta_family, distilbert_family,
    mpnet_family, modernbert_family;
extern const Family t5_family;

inline constexpr const Family* families[] = {
    &gpt2_family,        &llama_family,  &mistral_family,    &qwen2_family,   &qwen3_family,
    &gemma3_text_family, &gemma3_family, &bert_family,       &roberta_family, &xlm_roberta_family,
    &distilbert_family,  &mpnet_family,  &modernbert_family, &t5_family};

/// "a, b or c"
std::string one_of(std::span<const std::string_view> names);

int64_t read_size(const Settings& config, const std::string& key,
                  std::optional<int64_t> absent = {});
/// Transformers takes the names that most families have too, and those come first.
int64_t read_size(const Settings& config, const std::string& common, const std::string& own,
                  std::optional<int64_t> absent);
Activation read_activation(const Settings& config, const std::string& key,
                           const std::string& absent);
/// Null unless Transformers has an activation of that name, and we do.
std::optional<Activation> activation_named(std::string_view name);

/// `layers` copies of `block`.
StackSpec repeated(const BlockSpec& block, const Settings& config, const std::string& key,
                   std::optional<int64_t> layers = {});
/// For each layer, the second block if `layer_types` says that it slides, or without that key
/// `slides(layer)`. A model without a window has no second block.
StackSpec alternating(const BlockSpec& full, const std::optional<BlockSpec>& sliding,
                      const Settings& config, int64_t layers,
                      const std::function<bool(int64_t layer)>& slides);
/// `block` with the causal window of "sliding_window", or nothing if that is null.
std::optional<BlockSpec> with_sliding_window(BlockSpec block, const Settings& config);

enum class Class : std::uint8_t { base, language_model, classifier };
/// Notes the configuration's class, and gives its head a task and labels.
Class read_class(const Settings& config, const std::string& stem, const std::string& language_model,
                 Architecture& model);
/// A decoder's head, by its class: "lm_head" or "score".
void read_decoder_head(const Settings& config, Class kind, bool tied, Architecture& model);

/// Refuses an optional size that is not the one that the others imply.
void expect_size(const Settings& metadata, const std::string& key, int64_t size);
/// For a GGUF file of a family with LayerNorms, whose heads divide the width and share no keys.
/// Gives its epsilon.
double plain_gguf_epsilon(const Settings& metadata, const std::string& prefix, const Json& config);

}  // namespace regard::model
