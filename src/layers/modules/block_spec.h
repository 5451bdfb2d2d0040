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
};

}  // namespace regard::layers
