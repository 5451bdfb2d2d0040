// What one block of a model is. Each layer has its own.
#pragma once

#include "regard/layers.h"

namespace regard::layers {

/// It can grow where the public ResidualBlockOptions should not. A model's fingerprint follows
/// from it, so model/fingerprint.cpp does not compile until it knows of a new field.
struct BlockSpec {
  /// With its window, rotary positions and biases.
  MultiHeadAttentionOptions attention{};
  /// With its gating. This and `norm` may leave their width out.
  FeedForwardOptions feed_forward{};
  NormOptions norm{};
  /// Whether the norms stand before the sublayers, or after their sums.
  bool pre_norm = true;

  // Only inference has the rest.
  /// Whether a LayerNorm has a bias.
  bool norm_bias = true;
  /// Without it, attention takes the block's input as it is.
  bool attention_norm = true;
  /// Each head of the queries and of the keys has a norm, before it is rotated.
  bool head_norms = false;
  /// With `pre_norm`: each sublayer's result has a norm too, before it is added.
  bool output_norms = false;
  /// With `pre_norm`: attention over a source follows self-attention.
  bool cross_attention = false;
};

}  // namespace regard::layers
