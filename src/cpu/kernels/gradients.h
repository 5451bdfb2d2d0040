// The backward pass's steps between its products.
#pragma once

#include "cpu/kernels/scores.h"

namespace regard::cpu {

template <class Isa>
void dot_strips(const Real<Isa>* first, const Real<Isa>* second, int width, int vectors,
                Real<Isa>* dots) {
  constexpr int part = 8;  // Short sums, for a small error.
  with_constant<Isa::strip_vectors>(vectors, [&]<int Vectors>() {
    Vec<Isa> totals[Vectors] = {};
    for (int begin = 0; begin < width; begin += part) {
      Vec<Isa> sums[Vectors] = {};
      for (int column = begin; column < std::min(begin + part, width); ++column) {
        REGARD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const std::ptrdiff_t at = column * strip_rows<Isa> + v * Isa::lanes;
          sums[v] = Isa::fma(load<Isa>(first + at), load<Isa>(second + at), sums[v]);
        }
      }
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) totals[v] += sums[v];
    }
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) store<Isa>(totals[v], dots + v * Isa::lanes);
  });
}

/// dS = P ∘ (dP - delta), where delta = dO·O is the mean of dP under P. For a row with few keys
/// that is a difference of nearly equal numbers, whose rounding errors cancel only if delta is
/// taken from dP itself. So a second pass corrects each row that has all of its weight in this
/// tile.
template <class Isa>
void differentiate(const ScoreTile<Real<Isa>>& scores, Real<Isa>* d_weights,
                   const RowTerms<Real<Isa>>& rows) {
  const ScoreTile<Real<Isa>> tile = scores;
  for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
    const std::ptrdiff_t begin = tile.keys.begin * strip_rows<Isa> + lane;
    const std::ptrdiff_t end = tile.keys.end * strip_rows<Isa> + lane;
    const Vec<Isa> max = load<Isa>(rows.max + lane);
    const Vec<Isa> sum = load<Isa>(rows.sum + lane);
    const Vec<Isa> delta = load<Isa>(rows.delta + lane);
    const Vec<Isa> d_lse = load<Isa>(rows.d_lse + lane);
    const Vec<Isa> offset = delta - d_lse;
    const Vec<Isa> normaliser = 1 / sum;
    const Vec<Isa> hidden =
        sum == 0 ? Isa::broadcast(infinity<Real<Isa>>) : Isa::broadcast(-infinity<Real<Isa>>);

    Vec<Isa> here{};
    Vec<Isa> excess{};
    REGARD_PRAGMA(GCC unroll 2)
    for (std::ptrdiff_t at = begin; at < end; at += strip_rows<Isa>) {
      const Vec<Isa> score = load<Isa>(tile.data + at);
      const Vec<Isa> unscaled = exp<Isa>(score - max);
      const Vec<Isa> weight = unscaled * normaliser;
      const Vec<Isa> product = weight * (load<Isa>(d_weights + at) - offset);
      const Vec<Isa> d_score = score <= hidden ? Vec<Isa>{} : product;
      here += unscaled;
      excess += d_score;
      store<Isa>(score <= hidden ? Vec<Isa>{} : weight, tile.data + at);
      store<Isa>(d_score, d_weights + at);
    }

    // The forward pass summed the same numbers, though perhaps in another order.
    const Vec<Isa> sink = load<Isa>(rows.sink + lane);
    const Vec<Isa> error = (excess * sum - d_lse * here - delta * sink) / (here + sink);
    const Vec<Isa> correction =
        here + sink >= sum * (1 - 4 * std::numeric_limits<Real<Isa>>::epsilon()) &&
                error * 0 == 0  // It is finite.
            ? -error
            : Vec<Isa>{};
    if (sum_lanes<Isa>(Isa::max(correction, -correction)) == 0) continue;
    REGARD_PRAGMA(GCC unroll 2)
    for (std::ptrdiff_t at = begin; at < end; at += strip_rows<Isa>) {
      store<Isa>(Isa::fma(load<Isa>(tile.data + at), correction, load<Isa>(d_weights + at)),
                 d_weights + at);
    }
  }
}

template <class Isa>
void softcap_gradient(const ScoreTile<Real<Isa>>& d_scores, const Real<Isa>* capped,
                      Real<Isa> cap) {
  transform<Isa>(d_scores, [=](Vec<Isa> d_score, int key, int lane) {
    // A division, so that a saturated score gives exactly 1. A hidden one may be NaN.
    const Vec<Isa> t = load<Isa>(capped + key * strip_rows<Isa> + lane) / cap;
    return d_score == 0 ? d_score : d_score * Isa::fma(-t, t, Isa::broadcast(1));
  });
}

}  // namespace regard::cpu
