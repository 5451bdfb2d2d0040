// An embedding, a stack of blocks and a head: every family, for inference and for training.
#pragma once

#include <algorithm>

#include "layers/modules/embedding.h"
#include "layers/modules/residual_block.h"
#include "model/families/architecture.h"

namespace regard::model {

using layers::Batch;
using layers::ConstMatrix;
using layers::Integers;
using layers::Matrix;
using layers::Pass;

class Network {
 public:
  /// What `backward` needs.
  struct Saved {
    std::vector<layers::ResidualBlock::Saved> blocks;
    ConstMatrix last;  // The last block's output.
  };

  /// Adds its weights to `set`.
  Network(Architecture architecture, layers::WeightSet& set);

  const Architecture& architecture() const { return architecture_; }

  /// Whether all layers have the same rotary positions, or none.
  bool rotates_alike() const { return std::ranges::max(rotary_tables_) == 0; }

  /// Refuses unknown ids, a sequence past the model's window, and a cache of another shape.
  void check(const Checker& check, Integers ids, Integers offsets,
             const layers::Continued& continued = {}) const;

  /// The states of the last `rows` tokens, which are all of them unless there is one sequence.
  /// The arguments have been checked.
  Matrix states(Pass& pass, Integers ids, Batch& batch, int64_t rows, Saved* saved = nullptr) const;
  void logits(Pass& pass, const ConstMatrix& states, const Matrix& out) const;

  /// For a pre-norm network with a linear head.
  void backward(Pass& pass, Integers ids, const Batch& batch, const Saved& saved,
                const ConstMatrix& states, const ConstMatrix& d_logits) const;

 private:
  void embed(Pass& pass, Integers ids, Batch& batch, const Matrix& x) const;

  Architecture architecture_;
  layers::Embedding embedding_;
  layers::Weights* token_types_ = nullptr;
  layers::Norm norm_;
  std::vector<layers::ResidualBlock> blocks_;
  std::vector<int64_t> rotary_tables_;  // For each layer, numbered in the order of first use.
  std::optional<layers::Linear> head_dense_;
  std::optional<layers::Norm> head_norm_;
  std::optional<layers::Linear> output_;
};

}  // namespace regard::model
