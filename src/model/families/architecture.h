// A model family is a configuration of the shared layers, and a map of weight names.
#pragma once

#include <string>
#include <vector>

#include "base/files/settings.h"
#include "layers/modules/block_spec.h"
#include "layers/modules/dense.h"
#include "model/files/known_keys.h"
#include "model/pooling.h"
#include "regard/layers.h"

namespace regard::model {

using layers::BlockSpec;

constexpr int64_t most_layers = 4096;

/// Where a Hugging Face checkpoint has the weights whose names start with `ours`. In both, # stands
/// for the number of a block.
struct Naming {
  std::string ours;
  std::string theirs;
  bool transposed = false;  // A matrix is stored as (inputs, outputs).
  int part = 0;             // Their tensor holds `parts` of ours, one after another by outputs.
  int parts = 1;
};

/// From the last states to logits.
struct HeadSpec {
  enum class Task : std::uint8_t { none, next_token, masked_token, classes } task = Task::none;
  /// A linear layer with this function may come first, and then a norm.
  std::optional<layers::Nonlinearity> dense{};
  bool dense_bias = true;
  bool norm = false;
  /// Multiplies the states.
  float scale = 1;
  /// Of the last linear layer.
  bool bias = false;
  bool tied = false;  // Its matrix is the embedding's.

  /// A classifier takes one state for each text. For the last, it passes over `padding_id`.
  PoolingMode pooling = PoolingMode::first;
  std::optional<int64_t> padding_id{};
  std::vector<std::string> labels{};

  bool predicts_tokens() const { return task == Task::next_token || task == Task::masked_token; }
};

/// A learned bias for each head and each bucket of distances, which all layers share. Half of a
/// direction's buckets hold one distance each, and the others grow geometrically up to `farthest`.
struct Buckets {
  int64_t count;
  int64_t farthest;
};

struct StackSpec {
  /// Their keys and values have one shape, since they share a cache. If the first has its norms
  /// before the sublayers, one more follows the last block.
  std::vector<BlockSpec> blocks{};
  std::optional<Buckets> buckets{};
};

struct Architecture {
  std::string family{};  // The configuration's model_type.
  std::string name{};    // Its class in Transformers.
  EmbeddingOptions embedding{};
  int64_t token_types = 0;
  /// RoBERTa's positions start after this id, and its tokens of that id take none.
  std::optional<int64_t> padding_id{};
  bool embedding_norm = false;
  StackSpec stack{};
  /// It reads the source that `stack` attends to.
  std::optional<StackSpec> encoder{};
  int64_t max_length = 0;
  HeadSpec head{};

  /// One may stand before their names, if the checkpoint has a head.
  std::vector<std::string_view> bodies{};
  /// Where several fit a weight, the first that the checkpoint has is used.
  std::vector<Naming> names{};
  /// The checkpoint has each norm's weight less 1.
  bool norms_add_one = false;
  Warnings warnings{};

  const BlockSpec& first() const { return stack.blocks.front(); }
  int64_t layers() const { return std::ssize(stack.blocks); }
};

/// Refuses, by name, a family or a setting that the layers cannot follow.
Architecture read_architecture(const Settings& config);

/// Their name for one of our weights, or nothing if `naming` is for others.
std::optional<std::string> their_name(const Naming& naming, const std::string& ours);

}  // namespace regard::model
