// What a family's file provides, and what it may use.
#pragma once

#include "model/families/architecture.h"

namespace regard::model {

struct Family {
  std::string_view model_type;
  /// Of config.json, beside `config_keys`.
  const KnownKeys* keys;
  /// Fills in what config.json says. Sizes are checked afterwards.
  Architecture (*read)(const Settings& config);
};

extern const Family gpt2_family;
extern const Family bert_family;
extern const Family roberta_family;
extern const Family xlm_roberta_family;
extern const Family llama_family;
extern const Family qwen2_family;

inline constexpr const Family* families[] = {&gpt2_family,        &bert_family,  &roberta_family,
                                             &xlm_roberta_family, &llama_family, &qwen2_family};

int64_t read_size(const Settings& config, const std::string& key,
                  std::optional<int64_t> absent = {});
Activation read_activation(const Settings& config, const std::string& key,
                           const std::string& absent);
/// As many copies of `block` as `key` says.
std::vector<BlockSpec> repeated(const BlockSpec& block, const Settings& config,
                                const std::string& key);
/// Transformers 5 writes "rope_parameters", and earlier versions "rope_scaling".
std::string rotary_object(const Settings& config);
/// With its frequencies, scaled as the configuration says. `trained` is the model's window.
Rotary read_rotary(const Settings& config, int64_t head_dim, int64_t trained);

/// Notes the configuration's class, and returns whether it has a language model's head.
bool read_class(const Settings& config, const std::string& stem, const std::string& language_model,
                Architecture& model);

}  // namespace regard::model
