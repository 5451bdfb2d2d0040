// A model family is a configuration of the shared layers, and a map of weight names.
#pragma once

#include <string>
#include <vector>

#include "base/files/settings.h"
#include "layers/modules/block_spec.h"
#include "model/files/known_keys.h"
#include "regard/layers.h"

namespace regard::model {

using layers::BlockSpec;

constexpr int64_t most_layers = 4096;

/// Where a Hugging Face checkpoint has the weights whose names start with `ours`. In both, # stands
/// for the number of a block.
struct Naming {
  std::string_view ours;
  std::string theirs;
  bool transposed = false;  // A matrix is stored as (inputs, outputs).
  int part = 0;             // Their tensor holds `parts` of ours, one after another by outputs.
  int parts = 1;
};

enum class Head : std::uint8_t {
  none,
  linear,
  masked,  // BERT's: a linear layer, the activation and a norm, and then a linear layer with bias.
};

struct Architecture {
  std::string family{};  // The configuration's model_type.
  std::string name{};    // Its class in Transformers.
  EmbeddingOptions embedding{};
  int64_t token_types = 0;
  /// RoBERTa's positions start after this id, and its tokens of that id take none.
  std::optional<int64_t> padding_id{};
  /// One for each layer. Their keys and values have one shape, since they share a cache. If the
  /// first has its norms before the sublayers, one more follows the last block. Otherwise it
  /// follows the embedding.
  std::vector<BlockSpec> blocks{};
  int64_t max_length = 0;
  Head head = Head::none;
  Activation head_activation = Activation::gelu;
  bool tied = false;  // The head's matrix is the embedding's.

  std::string_view body{};  // Stands before their names if the checkpoint has a head.
  /// Where several fit a weight, the first that the checkpoint has is used.
  std::vector<Naming> names{};
  Warnings warnings{};

  const BlockSpec& first() const { return blocks.front(); }
  int64_t layers() const { return std::ssize(blocks); }
};

/// Refuses, by name, a family or a setting that the layers cannot follow.
Architecture read_architecture(const Settings& config);

/// Their name for one of our weights, or nothing if `naming` is for others.
std::optional<std::string> their_name(const Naming& naming, const std::string& ours);

}  // namespace regard::model
