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

/// dS = P ∘ (dP - mean), where the mean of dP under P is dO·O. For a row with few keys that is a
/// difference of nearly equal numbers, whose rounding errors cancel only if the mean is taken from
/// dP itself. So it is, for each row that has all of its weight in this tile.
template <class Isa>
void differentiate(const Tile<Real<Isa>>& scores, Real<Isa>* d_weights,
                   const RowTerms<Real<Isa>>& rows) {
  const Tile<Real<Isa>> tile = scores;
  for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
    const std::ptrdiff_t begin = tile.keys.begin * strip_rows<Isa> + lane;
    const std::ptrdiff_t end = tile.keys.end * strip_rows<Isa> + lane;
    const Vec<Isa> max = load<Isa>(rows.max + lane);
    const Vec<Isa> sum = load<Isa>(rows.sum + lane);
    const auto live = reinterpret_cast<Bits<Isa>>(sum != 0);

    Vec<Isa> here{};
    Vec<Isa> weighted{};
    REGARD_PRAGMA(GCC unroll 2)
    for (std::ptrdiff_t at = begin; at < end; at += strip_rows<Isa>) {
      const Vec<Isa> score = load<Isa>(tile.data + at);
      const Bits<Isa> visible = live & reinterpret_cast<Bits<Isa>>(score != -infinity<Real<Isa>>);
      const Vec<Isa> weight = from_bits<Isa>(bits_of<Isa>(exp<Isa>(score - max)) & visible);
      const Vec<Isa> d_weight = from_bits<Isa>(bits_of<Isa>(load<Isa>(d_weights + at)) & visible);
      here += weight;
      weighted = Isa::fma(weight, d_weight, weighted);
      store<Isa>(weight, tile.data + at);
    }

    // The forward pass summed the same numbers, though perhaps in another order.
    here += load<Isa>(rows.sink + lane);
    const Vec<Isa> mean = here >= sum * (1 - 4 * std::numeric_limits<Real<Isa>>::epsilon())
                              ? weighted / here
                              : load<Isa>(rows.mean + lane);
    const Vec<Isa> offset = mean - load<Isa>(rows.d_lse + lane);
    const Vec<Isa> normaliser = 1 / sum;
    REGARD_PRAGMA(GCC unroll 2)
    for (std::ptrdiff_t at = begin; at < end; at += strip_rows<Isa>) {
      const Vec<Isa> unscaled = load<Isa>(tile.data + at);
      const Vec<Isa> weight = unscaled * normaliser;
      const Vec<Isa> d_score = weight * (load<Isa>(d_weights + at) - offset);
      store<Isa>(unscaled == 0 ? Vec<Isa>{} : weight, tile.data + at);
      store<Isa>(unscaled == 0 ? Vec<Isa>{} : d_score, d_weights + at);
    }
  }
}

template <class Isa>
void softcap_gradient(const Tile<Real<Isa>>& d_scores, const Real<Isa>* capped, Real<Isa> cap) {
  transform<Isa>(d_scores, [=](Vec<Isa> d_score, int key, int lane) {
    // A division, so that a saturated score gives exactly 1. A hidden one may be NaN.
    const Vec<Isa> t = load<Isa>(capped + key * strip_rows<Isa> + lane) / cap;
    return d_score == 0 ? d_score : d_score * Isa::fma(-t, t, Isa::broadcast(1));
  });
}

/// `Element` is what the products take: Real, or BFloat16 for pairs.
template <class Isa, class Element>
void spread(const Tile<Real<Isa>>& source, Real<Isa>* wide, int pitch) {
  const Tile<Real<Isa>> tile = source;
  with_constant<Isa::strip_vectors>(tile.vectors, [&]<int Vectors>() {
    for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
      auto* row = reinterpret_cast<std::byte*>(wide + key * pitch);
      REGARD_UNROLL
      for (int lane = 0; lane < Vectors * Isa::lanes; lane += Isa::lanes) {
        RowAccess<Isa, Element>::store_whole(load<Isa>(tile.data + key * strip_rows<Isa> + lane),
                                             row, lane);
      }
    }
  });
}

}  // namespace regard::cpu
