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

  /// Gives the logits of each sequence's last rows, as the offsets `wanted` count them. If it
  /// throws, the batch's cache is as it was.
  void continue_sequences(layers::Pass& pass, layers::Integers ids, layers::Batch& batch,
                          layers::Integers wanted, const layers::Matrix& logits) const;
  /// Runs the encoder, and returns a new sequence of `sources` for the decoder to attend to.
  int64_t read_source(layers::Pass& pass, layers::Integers ids, KVCache& sources) const;

  std::optional<layers::WeightSet> weights;
  std::optional<model::Network> network;
  model::GenerationSettings generation;
  model::EmbeddingSettings embedding;
  ModelInfo info;
  std::string fingerprint;
  int64_t exact_tokens = 0;  // See long_prompts.h.
};

}  // namespace regard
