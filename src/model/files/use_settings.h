// The settings that only one use of a model needs. What is wrong with them stops only that use.
#pragma once

#include <exception>
#include <filesystem>

#include "model/files/known_keys.h"
#include "model/pooling.h"

namespace regard::model {

struct GenerationSettings {
  /// From generation_config.json, or without one from `config`.
  static GenerationSettings read(const Checker& check, const std::filesystem::path& folder,
                                 const Settings& config, Warnings& warnings);

  void read_penalty(const Settings& settings, const std::string& key);

  std::vector<int64_t> stop_tokens;
  float repetition_penalty = 1;
  /// What a decoder that has a source begins with.
  int64_t start_token = 0;
  std::exception_ptr refusal;
};

struct EmbeddingSettings {
  /// From sentence-transformers' files. Without them it is what that library does: the last token
  /// if `last_by_default`, and otherwise the mean. `width` is the model's.
  static EmbeddingSettings read(const Checker& check, const std::filesystem::path& folder,
                                int64_t width, bool last_by_default, Warnings& warnings);

  /// From the states of packed texts to a temporary with their embeddings, `width` wide.
  layers::Matrix embed(layers::Pass& pass, const layers::ConstMatrix& states,
                       layers::Integers offsets, int64_t prompt_tokens) const;

  std::vector<PoolingMode> modes{PoolingMode::mean};
  bool includes_prompt = true;
  /// What follows the pooling. Each may overwrite its input.
  std::vector<std::function<layers::Matrix(layers::Pass&, const layers::Matrix&)>> steps;
  int64_t width = 0;
  int64_t columns = 0;  // That are kept.
  std::exception_ptr refusal;
};

/// Refuses a folder with an adapter, such as a LoRA, which would be left out.
void refuse_adapter(const Checker& check, const std::filesystem::path& folder);

}  // namespace regard::model
