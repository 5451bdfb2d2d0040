// An embedding, a stack of blocks or two, and a head: every family, for inference and for training.
#pragma once

#include <map>

#include "layers/modules/embedding.h"
#include "model/block_stack.h"

namespace regard::model {

/// But for `check`, its functions take arguments that have been checked.
class Network {
 public:
  using Saved = BlockStack::Saved;

  /// Adds its weights to `set`.
  Network(Architecture architecture, layers::WeightSet& set);
  /// Call it once the weights have their values.
  void finish_loading();

  const Architecture& architecture() const { return architecture_; }
  bool rotates_alike() const { return stack_.rotates_alike(); }

  /// Refuses unknown ids, a sequence past the model's window, and a cache of another shape.
  void check(const Checker& check, Integers ids, Integers offsets,
             const layers::Continued& continued = {}) const;

  /// Of the main stack, which for a model with an encoder needs the batch's sources.
  Matrix states(Pass& pass, Integers ids, Batch& batch, const Wanted& wanted,
                Saved* saved = nullptr) const;
  /// Of all rows, from the first stack that reads a text.
  Matrix text_states(Pass& pass, Integers ids, Batch& batch) const;
  /// Runs the encoder, and puts what the decoder attends to in the batch's `sources`.
  void read_sources(Pass& pass, Integers ids, Batch& batch) const;

  /// It may overwrite `states`, unless the head is a plain linear layer.
  void logits(Pass& pass, const Matrix& states, const Matrix& out) const;
  /// A row of `out` for each text.
  void classify(Pass& pass, Integers ids, Batch& batch, const Matrix& out) const;

  /// For a decoder: each head's direct share of one token's logits times `factors`. `mixed` has a
  /// row of that token's heads' outputs for each layer, and `last` is its last block's output.
  void share_logits(Pass& pass, const std::map<int64_t, float>& factors, const ConstMatrix& mixed,
                    const float* last, float* shares) const;

  /// For a pre-norm network with a linear head.
  void backward(Pass& pass, Integers ids, const Batch& batch, const Saved& saved,
                const ConstMatrix& states, const ConstMatrix& d_logits) const;

 private:
  Matrix embed(Pass& pass, Integers ids, Batch& batch) const;

  Architecture architecture_;
  layers::Embedding embedding_;
  std::optional<layers::Norm> embedding_norm_;
  layers::Weights* token_types_;
  BlockStack stack_;
  std::optional<BlockStack> encoder_;
  std::optional<layers::Dense> head_dense_;
  std::optional<layers::Norm> head_norm_;
  std::optional<layers::Linear> output_;
};

}  // namespace regard::model
