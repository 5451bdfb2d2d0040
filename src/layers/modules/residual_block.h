// The one block of every model family.
#pragma once

#include "layers/modules/block_spec.h"
#include "layers/modules/feed_forward.h"
#include "layers/modules/multi_head.h"
#include "layers/modules/norm.h"

namespace regard::layers {

class ResidualBlock {
 public:
  struct Saved {
    MultiHeadAttention::Saved attention;
    FeedForward::Saved feed_forward;
    ConstMatrix norm_inputs[2];
  };

  ResidualBlock(WeightSet& set, const std::string& prefix, const BlockSpec& options);

  const MultiHeadAttention& attention() const { return attention_; }

  const MultiHeadAttention& cross_attention() const { return *cross_attention_; }

  /// `y` has the wanted rows. Unless the pass trains, it may begin where `x` does.
  Saved forward(Pass& pass, const Batch& batch, int64_t layer, const ConstMatrix& x,
                const Matrix& y, const Wanted& wanted) const;
  /// `d_x` may be `d_y`.
  void backward(Pass& pass, const Saved& saved, const ConstMatrix& d_y, const Matrix& d_x) const;

  /// For a pre-norm block: how far each head moves one token's state along `direction`.
  void share_among_heads(Pass& pass, const float* mixed, std::vector<double> direction,
                         float* shares) const;

 private:
  bool pre_norm_;
  std::optional<Norm> attention_norm_;
  MultiHeadAttention attention_;
  Norm feed_forward_norm_;
  FeedForward feed_forward_;
  std::optional<Norm> attention_output_norm_;
  std::optional<Norm> feed_forward_output_norm_;
  std::optional<Norm> cross_attention_norm_;
  std::optional<MultiHeadAttention> cross_attention_;
};

void check_options(const Checker& check, const BlockSpec& options);

}  // namespace regard::layers
