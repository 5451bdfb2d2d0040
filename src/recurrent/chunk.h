// The delta rule over a chunk of tokens, as matrix products. For each token it is
//
//   S = exp(g)·S     u = beta·(v - Sᵀk)     S += k·uᵀ     o = Sᵀq
//
// Let S be the state before the chunk, γ[i] the decay from there through token i, and Γ[i][j] that
// from after token j through token i. Then
//
//   e[i] = v[i] - γ[i]·Sᵀk[i] - Σ_{j<i} Γ[i][j]·(k[i]·k[j])·u[j]     u[i] = beta[i]·e[i]
//   o[i] =        γ[i]·Sᵀq[i] + Σ_{j≤i} Γ[i][j]·(q[i]·k[j])·u[j]
//   S'   = γ[last]·S + Σ_j Γ[last][j]·k[j]·u[j]ᵀ
//
// So queries and negated keys take the same products, and are stacked in one matrix.
#pragma once

#include <cmath>

#include "base/scratch.h"
#include "cpu/path.h"
#include "recurrent/delta_call.h"

namespace regard {

/// The work within a chunk grows with its length, and the passes over the state get fewer.
constexpr int chunk_tokens = 32;

template <class Real>
cpu::RealRows<Real> take_matrix(Arena& arena, int64_t rows, int width) {
  const int pitch = cpu::packed_pitch(width);
  return {arena.take<Real>(round_up(rows, cpu::max_lanes) * pitch), pitch};
}

/// One worker's. A stacked matrix has `count` rows for the queries, and then as many for the keys.
template <class Real>
struct Chunk {
  using Rows = cpu::RealRows<Real>;

  Chunk(const DeltaCall& call, const cpu::Kernels<Real>& kernels, Arena& arena)
      : call(call),
        kernels(kernels),
        inputs(take_matrix<Real>(arena, 2 * chunk_tokens, call.head_dim)),
        decayed(take_matrix<Real>(arena, 2 * chunk_tokens, call.head_dim)),
        keys_left(take_matrix<Real>(arena, chunk_tokens, call.head_dim)),
        key_columns(take_matrix<Real>(arena, call.head_dim, chunk_tokens)),
        decays(take_matrix<Real>(arena, chunk_tokens, chunk_tokens)),
        mixing(take_matrix<Real>(arena, 2 * chunk_tokens, chunk_tokens)),
        reads(take_matrix<Real>(arena, 2 * chunk_tokens, call.value_dim)),
        updates(take_matrix<Real>(arena, chunk_tokens, call.value_dim)) {}

  /// Finds e and u for the chunk that begins at token `first`. Queries are left out unless wanted.
  void solve(const DeltaCall::Span& span, int64_t head, int64_t first, Rows state, bool queries) {
    count = static_cast<int>(std::min<int64_t>(chunk_tokens, span.length - first));
    const int top = queries ? 0 : count;
    read_gates(span, head, first);
    read_inputs(span, head / call.group(), first, top);
    multiply({.a = decayed.from(top),
              .b = state,
              .c = reads.from(top),
              .rows = 2 * count - top,
              .steps = call.head_dim,
              .width = call.value_dim});
    mix(top);
    const InputSlice values = call.rows(call.v, span);
    for (int i = 0; i < count; ++i) {
      kernels.add_row(values.at(head, first + i), values.format(call.value_dim), 1,
                      reads[count + i]);
      if (i > 0) add_updates(count + i, i);
      kernels.matrices.combine(updates[i], beta[i], reads[count + i], 0, nullptr, call.value_dim);
    }
  }

  /// Leaves o in the first rows of `reads`.
  void read_out() {
    for (int i = 0; i < count; ++i) add_updates(i, i + 1);
  }

  void advance(Rows state, Rows next) {
    multiply({.a = keys_left,
              .transposed = true,
              .b = updates,
              .c = next,
              .addend = state,
              .keep = from_start[count - 1],
              .rows = call.head_dim,
              .steps = count,
              .width = call.value_dim});
  }

  /// Has the next products fetch the inputs of the chunk at `first`, if there is one.
  void prefetch_inputs(const DeltaCall::Span& span, int64_t head, int64_t first) {
    prefetch.count = prefetch.prefetched = 0;
    prefetch_rows(call.q, span, head / call.group(), first, call.head_dim);
    prefetch_rows(call.k, span, head / call.group(), first, call.head_dim);
    prefetch_rows(call.v, span, head, first, call.value_dim);
  }

  template <class Byte>
  void prefetch_rows(const Operand<Byte>& array, const DeltaCall::Span& span, int64_t head,
                     int64_t first, int width) {
    if (!array || first < 0 || first >= span.length) return;
    const auto run = call.rows(array, span).run(head, first, width);
    prefetch.add({run.data, run.row_stride, run.format}, 0,
                 static_cast<int>(std::min<int64_t>(chunk_tokens, span.length - first)));
  }

  void multiply(const cpu::MatrixProduct<Real>& product) {
    kernels.matrices.multiply(product, prefetch);
  }

  /// Multiplies a stacked (2·count, count) matrix by [Γ; -Γ], and clears what the sums leave out.
  void decay_pairs(Rows pairs, int top) const {
    for (int row = top; row < 2 * count; ++row) {
      const bool key = row >= count;
      const int i = key ? row - count : row;
      const int end = key ? i : i + 1;
      const Real sign = key ? -1 : 1;
      Real* entries = pairs[row];
      const Real* factors = decays[i];
      for (int j = 0; j < end; ++j) entries[j] *= sign * factors[j];
      std::fill(entries + end, entries + count, 0);
    }
  }

  const DeltaCall& call;
  const cpu::Kernels<Real>& kernels;
  int count = 0;
  Rows inputs;                    // [q; k], normalised.
  Rows decayed;                   // [γ·q; -γ·k]
  Rows keys_left;                 // Γ[last]·k
  Rows key_columns;               // kᵀ
  Rows decays;                    // Γ
  Rows mixing;                    // [Γ∘q·kᵀ; -Γ∘k·kᵀ]
  Rows reads;                     // [o; e]
  Rows updates;                   // u
  Real from_start[chunk_tokens];  // γ
  Real beta[chunk_tokens];
  Real normalisers[2 * chunk_tokens];
  cpu::PrefetchQueue prefetch;

 private:
  /// Decays are products, and never quotients or differences of sums. So a strong one underflows to
  /// 0, and does not cost the weak ones after it their precision.
  void read_gates(const DeltaCall::Span& span, int64_t head, int64_t first) {
    const InputSlice g = call.rows(call.g, span);
    const InputSlice strengths = call.rows(call.beta, span);
    double row[chunk_tokens];
    double whole = 1;
    for (int i = 0; i < count; ++i) {
      const double decay = std::exp(read_real<double>(g.at(head, first + i), g.dtype));
      for (int j = 0; j < i; ++j) row[j] *= decay;
      row[i] = 1;
      std::transform(row, row + i + 1, decays[i], [](double x) { return static_cast<Real>(x); });
      from_start[i] = static_cast<Real>(whole *= decay);
      beta[i] = read_real<Real>(strengths.at(head, first + i), strengths.dtype);
    }
  }

  void read_inputs(const DeltaCall::Span& span, int64_t key_head, int64_t first, int top) {
    const cpu::MatrixKernels<Real>& matrices = kernels.matrices;
    const int width = call.head_dim;
    const InputSlice sources[] = {call.rows(call.q, span), call.rows(call.k, span)};
    for (int row = top; row < 2 * count; ++row) {
      const bool key = row >= count;
      const int i = key ? row - count : row;
      const InputSlice& source = sources[key ? 1 : 0];
      Real* x = inputs[row];
      kernels.load_row(source.at(key_head, first + i), source.format(width), x);
      if (call.normalize) {
        normalisers[row] = 1 / std::sqrt(matrices.dot(x, x, width) + static_cast<Real>(1e-6));
        matrices.combine(x, normalisers[row], x, 0, nullptr, width);
      }
      matrices.combine(decayed[row], key ? -from_start[i] : from_start[i], x, 0, nullptr, width);
      if (key) matrices.combine(keys_left[i], decays[count - 1][i], x, 0, nullptr, width);
    }
  }

  void mix(int top) {
    kernels.matrices.transpose(inputs.from(count), count, call.head_dim, key_columns);
    multiply({.a = inputs.from(top),
              .b = key_columns,
              .c = mixing.from(top),
              .rows = 2 * count - top,
              .steps = call.head_dim,
              .width = count});
    decay_pairs(mixing, top);
  }

  /// A row at a time, so that a later token's NaN never meets a factor of 0.
  void add_updates(int row, int tokens) {
    multiply({.a = mixing.from(row),
              .b = updates,
              .c = reads.from(row),
              .addend = reads.from(row),
              .rows = 1,
              .steps = tokens,
              .width = call.value_dim});
  }
};

/// Copies one head's state, or clears `state` if there is none.
template <class Real>
void read_state(const Chunk<Real>& chunk, const InputSlice& source, int64_t head,
                cpu::RealRows<Real> state) {
  for (int row = 0; row < chunk.call.head_dim; ++row) {
    if (source) {
      chunk.kernels.load_row(source.at(head, row), source.format(chunk.call.value_dim), state[row]);
    } else {
      std::fill_n(state[row], state.pitch, 0);
    }
  }
}

/// Rows past the last offset belong to no sequence, and become 0.
inline void clear_uncovered(const DeltaCall& call, const Output& array, int64_t heads, int width) {
  clear_heads(array.first(), heads, width, call.covered(), call.tokens);
}

/// In multiply-adds. Moving a state costs as much as a few tokens.
inline double delta_operations(const DeltaCall& call) {
  const auto tokens = static_cast<double>(call.key_shape[0] * call.tokens + 4 * call.batch[0]);
  return 3 * tokens * static_cast<double>(call.heads) * (call.head_dim + chunk_tokens) *
         call.value_dim;
}

}  // namespace regard
