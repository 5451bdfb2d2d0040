// The blocks of an encoder or a decoder, with what they share.
#pragma once

#include "layers/modules/residual_block.h"
#include "model/families/architecture.h"

namespace regard::model {

using layers::Batch;
using layers::ConstMatrix;
using layers::Integers;
using layers::Matrix;
using layers::Pass;
using layers::Wanted;

class BlockStack {
 public:
  /// What `backward` needs.
  struct Saved {
    std::vector<layers::ResidualBlock::Saved> blocks;
    ConstMatrix last;  // The last block's output.
  };

  /// Adds its weights to `set`.
  BlockStack(const StackSpec& spec, const std::string& prefix, layers::WeightSet& set);
  /// Call it once the weights have their values.
  void finish_loading();

  const std::vector<layers::ResidualBlock>& blocks() const { return blocks_; }
  const std::optional<layers::Norm>& norm() const { return norm_; }
  /// Whether all layers have the same rotary positions, or none.
  bool rotates_alike() const { return std::ranges::max(rotary_tables_) == 0; }

  /// Gives the wanted rows' states. Unless the pass trains, they overwrite `x`.
  Matrix forward(Pass& pass, Batch& batch, Matrix x, const Wanted& wanted, Saved* saved) const;
  /// For pre-norm blocks. `d` comes as the states' gradient, and leaves as that of x.
  void backward(Pass& pass, const Saved& saved, const Matrix& d) const;

 private:
  std::optional<layers::Norm> norm_;
  std::vector<layers::ResidualBlock> blocks_;
  std::vector<int64_t> rotary_tables_;  // For each layer, numbered in the order of first use.
  std::optional<Buckets> buckets_;
  bool causal_;
  layers::Weights* bucket_biases_ = nullptr;
  std::vector<float> relative_bias_;  // Those, for each head and distance.
};

}  // namespace regard::model
