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
  std::exception_ptr refusal;
};

struct EmbeddingSettings {
  /// From sentence-transformers' files. `width` is the model's.
  static EmbeddingSettings read(const Checker& check, const std::filesystem::path& folder,
                                int64_t width, bool last_by_default, Warnings& warnings);

  Pooling pooling{};
  int64_t columns = 0;
  std::exception_ptr refusal;
};

/// Refuses a folder with an adapter, such as a LoRA, which would be left out.
void refuse_adapter(const Checker& check, const std::filesystem::path& folder);

}  // namespace regard::model
