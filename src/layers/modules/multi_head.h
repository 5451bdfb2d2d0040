// Attention between learned projections.
#pragma once

#include "layers/batch.h"
#include "layers/modules/linear.h"
#include "layers/modules/norm.h"

namespace regard::layers {

class MultiHeadAttention {
 public:
  /// Queries come from `x`, and keys and values from `source`.
  struct Inputs {
    ConstMatrix x;
    /// For self-attention, all of the batch's rows, of which x has the wanted ones.
    ConstMatrix source;
    const Batch& batch;
    Integers source_offsets{};  // For cross-attention.
    int64_t layer = 0;          // Of the cache.
    Wanted wanted{batch.offsets};
  };

  struct Saved {
    ConstMatrix x;
    ConstMatrix source;
    bool cross = false;
    Integers q_offsets;
    Integers k_offsets;
    ConstMatrix angles;
    Matrix q;
    Matrix k;
    Matrix v;
    Matrix mixed{};  // The heads' outputs, side by side.
    float* state = nullptr;
  };

  MultiHeadAttention(WeightSet& set, const std::string& prefix,
                     const MultiHeadAttentionOptions& options,
                     const std::optional<NormOptions>& head_norm = {});

  /// Works out the batch's angles, which layers with the same options share.
  void prepare(Pass& pass, Batch& batch) const;
  /// Refuses a call with or without a source, if the options rule that out.
  void check_source(const Checker& check, bool has_source) const;
  /// Refuses a cache whose keys and values have another shape.
  void check_cache(const Checker& check, const KVCache& cache) const;

  /// The addends are as in Linear. For self-attention, `d_source` is `d_x`.
  Saved forward(Pass& pass, const Inputs& inputs, const Matrix& y,
                const ConstMatrix& addend = {}) const;
  void backward(Pass& pass, const Saved& saved, const ConstMatrix& d_y, const Matrix& d_x,
                const Matrix& d_source, const ConstMatrix& addend = {}) const;

  /// Cross-attention in two steps, so that a source's keys and values are computed once. The first
  /// puts them in the batch's `sources`. Its rows are those of `source`.
  void remember(Pass& pass, const Batch& batch, int64_t layer, const ConstMatrix& source) const;
  void recall(Pass& pass, const Batch& batch, Integers offsets, int64_t layer, const ConstMatrix& x,
              const Matrix& y, const ConstMatrix& addend) const;

  /// From one token's heads' outputs, a row with the result of each head alone, one with that of
  /// none, and one with that of all.
  Matrix project_heads(Pass& pass, const float* mixed) const;

 private:
  AttentionOptions options_for(const Pass& pass, const Saved& saved) const;
  void rotate(const Pass& pass, const ConstMatrix& angles, const Matrix& rows, bool back) const;
  void append(const Pass& pass, const Continued& to, Integers offsets, int64_t layer,
              const Matrix& k, const Matrix& v) const;
  /// Some rows of the queries, which belong to `count` sequences from `first` on.
  struct Part {
    int64_t first;
    int64_t count;
    TokenRange rows;
  };
  void attend_part(const Saved& saved, const Inputs& inputs, const Part& part,
                   const AttentionOptions& options) const;
  /// For one sequence that has tokens in int8.
  void attend_in_int8(const Saved& saved, const Inputs& inputs, int64_t index,
                      AttentionOptions options) const;
  void attend(const Pass& pass, const Saved& saved, const Inputs& inputs) const;

  MultiHeadAttentionOptions options_;  // With the defaults filled in.
  Linear query_;
  Linear key_;
  Linear value_;
  Linear output_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
};

/// With the defaults and the rotary frequencies filled in.
MultiHeadAttentionOptions completed(MultiHeadAttentionOptions options);

void check_options(const Checker& check, const MultiHeadAttentionOptions& options);

}  // namespace regard::layers
