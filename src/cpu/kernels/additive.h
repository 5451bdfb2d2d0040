// Additive scores, s = Σ w · tanh(q + k), and their gradients.
#pragma once

#include "cpu/kernels/math.h"

namespace regard::cpu {

template <class Isa>
void additive_score(const AdditiveInputs<Real<Isa>>& in, const ScoreTile<Real<Isa>>& scores) {
  const std::ptrdiff_t pitch = packed_pitch(in.head_dim);
  with_constant<Isa::strip_vectors>(scores.vectors, [&]<int Vectors>() {
    for (int key = scores.keys.begin; key < scores.keys.end; ++key) {
      Vec<Isa> sums[Vectors] = {};
      for (int first = 0; first < in.head_dim; first += 16) {  // In parts, for a smaller error.
        Vec<Isa> parts[Vectors] = {};
        for (int d = first; d < std::min(first + 16, in.head_dim); ++d) {
          const Real<Isa> k = in.keys[key * pitch + d];
          REGARD_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const std::ptrdiff_t at = d * strip_rows<Isa> + v * Isa::lanes;
            parts[v] =
                Isa::fma(load<Isa>(in.w + at), tanh<Isa>(load<Isa>(in.queries + at) + k), parts[v]);
          }
        }
        REGARD_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[v] += parts[v];
      }
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        store<Isa>(sums[v], scores.data + key * strip_rows<Isa> + v * Isa::lanes);
      }
    }
  });
}

template <class Isa>
void additive_gradients(const AdditiveInputs<Real<Isa>>& in, const ScoreTile<Real<Isa>>& d_scores,
                        const AdditiveInputs<Real<Isa>, Real<Isa>>& sums) {
  const std::ptrdiff_t pitch = packed_pitch(in.head_dim);
  const auto add = [](Vec<Isa> value, Real<Isa>* sum) { store<Isa>(load<Isa>(sum) + value, sum); };
  for (int d = 0; d < in.head_dim; ++d) {
    Vec<Isa> d_keys[tile_keys];  // Summed over their lanes once, after all the vectors.
    for (int key = d_scores.keys.begin; key < d_scores.keys.end; ++key) d_keys[key] = Vec<Isa>{};
    for (int lane = 0; lane < d_scores.vectors * Isa::lanes; lane += Isa::lanes) {
      const std::ptrdiff_t at = d * strip_rows<Isa> + lane;
      const Vec<Isa> q = load<Isa>(in.queries + at);
      const Vec<Isa> w = load<Isa>(in.w + at);
      Vec<Isa> d_query{};
      Vec<Isa> d_w{};
      for (int key = d_scores.keys.begin; key < d_scores.keys.end; ++key) {
        const Vec<Isa> d_score = load<Isa>(d_scores.data + key * strip_rows<Isa> + lane);
        // A hidden key has a gradient of 0, and may hold NaN.
        const Vec<Isa> t = tanh<Isa>(d_score == 0 ? d_score : q + in.keys[key * pitch + d]);
        const Vec<Isa> d_sum = d_score * w * Isa::fma(-t, t, Isa::broadcast(1));
        d_w = Isa::fma(d_score, t, d_w);
        d_query += d_sum;
        d_keys[key] += d_sum;
      }
      add(d_query, sums.queries + at);
      add(d_w, sums.w + at);
    }
    for (int key = d_scores.keys.begin; key < d_scores.keys.end; ++key) {
      sums.keys[key * pitch + d] += sum_lanes<Isa>(d_keys[key]);
    }
  }
}

}  // namespace regard::cpu
