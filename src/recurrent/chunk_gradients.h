// The gradients of one chunk: the products of chunk.h, taken in reverse.
#pragma once

#include "recurrent/chunk.h"

namespace regard {

template <class Real>
class ChunkGradients {
 public:
  using Rows = cpu::RealRows<Real>;

  ChunkGradients(const DeltaCall& call, Arena& arena)
      : d_reads(take_matrix<Real>(arena, 2 * chunk_tokens, call.value_dim)),
        d_inputs(take_matrix<Real>(arena, 2 * chunk_tokens, call.head_dim)),
        d_keys_left_(take_matrix<Real>(arena, chunk_tokens, call.head_dim)),
        d_mixing_(take_matrix<Real>(arena, 2 * chunk_tokens, chunk_tokens)),
        columns_(take_matrix<Real>(arena, call.value_dim, std::max(call.head_dim, chunk_tokens))) {}

  /// The chunk has been solved from `state`, and `d_reads` begins with the gradient of o. This
  /// turns `d_state` from the gradient of the state after the chunk into that of `state`.
  void differentiate(Chunk<Real>& chunk, Rows state, Rows d_state) {
    const int count = chunk.count;
    const int keys = chunk.call.head_dim;
    substitute_backwards(chunk, d_state);
    times_transposed(chunk, d_reads, 2 * count, state, keys, d_inputs);
    times_transposed(chunk, chunk.updates, count, d_state, keys, d_keys_left_);
    times_transposed(chunk, d_reads, 2 * count, chunk.updates, count, d_mixing_);
    differentiate_decays(chunk, state, d_state);
    chunk.multiply({.a = chunk.decayed,
                    .transposed = true,
                    .b = d_reads,
                    .c = d_state,
                    .addend = d_state,
                    .keep = chunk.from_start[count - 1],
                    .rows = keys,
                    .steps = 2 * count,
                    .width = chunk.call.value_dim});
    differentiate_inputs(chunk);
  }

  Rows d_reads;   // Its second half is also the gradient of v.
  Rows d_inputs;  // Until `differentiate_inputs`, the gradient of `decayed`.
  Real d_g[chunk_tokens];
  Real d_beta[chunk_tokens];

 private:
  /// Each u reaches the loss through the next state, the outputs, and the errors after it.
  void substitute_backwards(Chunk<Real>& chunk, Rows d_state) {
    const cpu::MatrixKernels<Real>& matrices = chunk.kernels.matrices;
    const int count = chunk.count;
    const int width = chunk.call.value_dim;
    const Rows d_errors = d_reads.from(count);
    // Adds to `rows` rows from `token` on what `steps` rows of `d_reads` from `first` on pass back.
    const auto add_from = [&](int first, int steps, int token, int rows) {
      chunk.multiply({.a = chunk.mixing.from(first, token),
                      .transposed = true,
                      .b = d_reads.from(first),
                      .c = d_errors.from(token),
                      .addend = d_errors.from(token),
                      .rows = rows,
                      .steps = steps,
                      .width = width});
    };
    chunk.multiply({.a = chunk.keys_left,
                    .b = d_state,
                    .c = d_errors,
                    .rows = count,
                    .steps = chunk.call.head_dim,
                    .width = width});
    add_from(0, count, 0, count);
    for (int i = count - 1; i >= 0; --i) {
      if (i + 1 < count) add_from(count + i + 1, count - i - 1, i, 1);
      d_beta[i] = matrices.dot(d_errors[i], chunk.reads[count + i], width);
      matrices.combine(d_errors[i], chunk.beta[i], d_errors[i], 0, nullptr, width);
    }
  }

  /// out = left·rightᵀ, where both have Dv columns.
  void times_transposed(Chunk<Real>& chunk, Rows left, int rows, Rows right, int width, Rows out) {
    const int steps = chunk.call.value_dim;
    chunk.kernels.matrices.transpose(right, width, steps, columns_);
    chunk.multiply(
        {.a = left, .b = columns_, .c = out, .rows = rows, .steps = steps, .width = width});
  }

  /// A token's g is in every decay that spans it. Summing just those takes no difference of large
  /// sums, so the gradient under a strong decay is as small as it should be.
  void differentiate_decays(const Chunk<Real>& chunk, Rows state, Rows d_state) {
    const auto dot = chunk.kernels.matrices.dot;
    const int count = chunk.count;
    const int keys = chunk.call.head_dim;
    double before = 0;
    for (int row = 0; row < keys; ++row) {
      before += dot(state[row], d_state[row], chunk.call.value_dim);
    }
    before *= chunk.from_start[count - 1];
    double sums[chunk_tokens];
    for (int t = 0; t < count; ++t) {
      sums[t] = before;
      before += dot(d_keys_left_[t], chunk.keys_left[t], keys);
    }
    for (int i = 0; i < count; ++i) {
      const int key = count + i;
      double spanning = double{dot(d_inputs[i], chunk.decayed[i], keys)} +
                        dot(d_inputs[key], chunk.decayed[key], keys);
      for (int t = 0; t <= i; ++t) {
        sums[t] += spanning;
        spanning += d_mixing_[i][t] * chunk.mixing[i][t] + d_mixing_[key][t] * chunk.mixing[key][t];
      }
    }
    std::transform(sums, sums + count, d_g, [](double x) { return static_cast<Real>(x); });
  }

  void differentiate_inputs(Chunk<Real>& chunk) {
    const auto combine = chunk.kernels.matrices.combine;
    const int count = chunk.count;
    const int width = chunk.call.head_dim;
    const Rows d_keys = d_inputs.from(count);
    for (int i = 0; i < count; ++i) {
      const Real decay = chunk.from_start[i];
      combine(d_inputs[i], decay, d_inputs[i], 0, nullptr, width);
      combine(d_keys[i], -decay, d_keys[i], chunk.decays[count - 1][i], d_keys_left_[i], width);
    }
    chunk.decay_pairs(d_mixing_, 0);
    chunk.multiply({.a = d_mixing_,
                    .b = chunk.inputs.from(count),
                    .c = d_inputs,
                    .addend = d_inputs,
                    .rows = 2 * count,
                    .steps = count,
                    .width = width});
    chunk.multiply({.a = d_mixing_,
                    .transposed = true,
                    .b = chunk.inputs,
                    .c = d_keys,
                    .addend = d_keys,
                    .rows = count,
                    .steps = 2 * count,
                    .width = width});
  }

  Rows d_keys_left_;
  Rows d_mixing_;
  Rows columns_;
};

}  // namespace regard
