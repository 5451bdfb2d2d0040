#pragma once

#include "model/files/use_settings.h"
#include "model/network.h"
#include "regard/model.h"

namespace regard {

struct Model::State {
  State(const Checker& check, const std::filesystem::path& path, const LoadOptions& options);

  /// Refuses what `Model::logits` cannot do with these ids.
  void check_sequence(const Checker& check, layers::Integers ids,
                      const LogitsOptions& options) const;

  std::optional<layers::WeightSet> weights;
  std::optional<model::Network> network;
  model::GenerationSettings generation;
  model::EmbeddingSettings embedding;
  ModelInfo info;
  std::string fingerprint;
};

}  // namespace regard
