// The online softmax, for strips and for a few rows.
#pragma once

#include "cpu/kernels/math.h"

namespace regard::cpu {

template <class Isa>
void absorb(const ScoreTile<Real<Isa>>& scores, const Softmax<Real<Isa>>& softmax) {
  with_constant<Isa::strip_vectors>(scores.vectors, [&]<int Vectors>() {
    Real<Isa>* const begin = scores.data + scores.keys.begin * strip_rows<Isa>;
    Real<Isa>* const end = scores.data + scores.keys.end * strip_rows<Isa>;

    Vec<Isa> top[Vectors];
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) top[v] = load<Isa>(softmax.max + v * Isa::lanes);
    constexpr int at_once = 4;  // Keys. One at a time, each maximum would wait for the last.
    const Real<Isa>* row = begin;
    for (; end - row >= at_once * strip_rows<Isa>; row += at_once * strip_rows<Isa>) {
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const auto at = [&](int key) {
          return load<Isa>(row + key * strip_rows<Isa> + v * Isa::lanes);
        };
        top[v] = Isa::max(top[v], Isa::max(Isa::max(at(0), at(1)), Isa::max(at(2), at(3))));
      }
    }
    for (; row < end; row += strip_rows<Isa>) {
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) top[v] = Isa::max(top[v], load<Isa>(row + v * Isa::lanes));
    }

    Vec<Isa> rescale[Vectors];
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec<Isa> before = load<Isa>(softmax.max + v * Isa::lanes);
      store<Isa>(top[v], softmax.max + v * Isa::lanes);
      // A row that has seen no key would get -inf - -inf = NaN. Any other origin gives it weights
      // of 0.
      top[v] = top[v] == -infinity<Real<Isa>> ? Vec<Isa>{} : top[v];
      rescale[v] = exp<Isa>(before - top[v]);
    }

    Vec<Isa> sum[Vectors] = {};
    for (Real<Isa>* row = begin; row < end; row += strip_rows<Isa>) {
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec<Isa> weight = exp<Isa>(load<Isa>(row + v * Isa::lanes) - top[v]);
        store<Isa>(weight, row + v * Isa::lanes);
        sum[v] += weight;
      }
    }

    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Real<Isa>* total = softmax.sum + v * Isa::lanes;
      store<Isa>(Isa::fma(rescale[v], load<Isa>(total), sum[v]), total);
      store<Isa>(rescale[v], softmax.rescale + v * Isa::lanes);
      if (softmax.added != nullptr) store<Isa>(sum[v], softmax.added + v * Isa::lanes);
    }
  });
}

/// A few rows at a time, since each addition waits for the one before it.
template <class Isa>
REGARD_INLINE void sum_rows_in_order(const DecodeTile<Real<Isa>>& weights,
                                     const Softmax<Real<Isa>>& softmax) {
  constexpr int together = 4;
  for (int first = 0; first < weights.rows; first += together) {
    Real<Isa> sums[together] = {};
    for (int key = weights.keys.begin; key < weights.keys.end; ++key) {
      REGARD_UNROLL
      for (int i = 0; i < together; ++i)
        sums[i] += weights.row(std::min(first + i, weights.rows - 1))[key];
    }
    for (int row = first; row < std::min(first + together, weights.rows); ++row) {
      const Real<Isa> added = sums[row - first];
      softmax.sum[row] = Isa::fma(Isa::broadcast(softmax.rescale[row]),
                                  Isa::broadcast(softmax.sum[row]), Isa::broadcast(added))[0];
      if (softmax.added != nullptr) softmax.added[row] = added;
    }
  }
}

template <class Isa>
REGARD_INLINE Vec<Isa> lane_numbers() {
  return []<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    return Vec<Isa>{Lane...};
  }(std::make_integer_sequence<int, Isa::lanes>());
}

/// What `absorb_rows` does to one row that starts at key 0, in registers. With no other row to
/// overlap with, each trip through memory would add to its latency.
template <class Isa>
REGARD_INLINE void absorb_lone_row(Real<Isa>* scores, int keys, const Softmax<Real<Isa>> softmax) {
  const auto larger = [](Vec<Isa> a, Vec<Isa> b) { return Isa::max(a, b); };
  const int last = (keys - 1) / Isa::lanes * Isa::lanes;
  const Vec<Isa> tail = lane_numbers<Isa>() < static_cast<Real<Isa>>(keys - last)
                            ? load<Isa>(scores + last)
                            : Isa::broadcast(-infinity<Real<Isa>>);
  const Vec<Isa> before = Isa::broadcast(*softmax.max);
  Vec<Isa> top = before;
  for (int key = 0; key < last; key += Isa::lanes) top = larger(top, load<Isa>(scores + key));
  top = Isa::broadcast(across_lanes<Isa>(larger(top, tail), larger)[0]);
  const Vec<Isa> origin = top == -infinity<Real<Isa>> ? Vec<Isa>{} : top;
  Vec<Isa> sum{};
  const auto weigh = [&](Vec<Isa> score, int key) __attribute__((always_inline)) {
    const Vec<Isa> weight = exp<Isa>(score - origin);
    store<Isa>(weight, scores + key);
    sum += weight;
  };
  for (int key = 0; key < last; key += Isa::lanes) weigh(load<Isa>(scores + key), key);
  weigh(tail, last);
  const Real<Isa> rescale = exp<Isa>(before - origin)[0];
  const Real<Isa> added = sum_lanes<Isa>(sum);
  *softmax.max = top[0];
  *softmax.rescale = rescale;
  *softmax.sum = *softmax.sum * rescale + added;
  if (softmax.added != nullptr) *softmax.added = added;
}

/// `absorb` for a DecodeTile. Each stage is a loop of its own, so that the rows' latencies overlap.
/// If it is `Invariant`, it adds a row's weights one after another, as `absorb` does.
template <class Isa, bool Invariant>
void absorb_rows(const DecodeTile<Real<Isa>>& scores, const Softmax<Real<Isa>>& state) {
  if (!Invariant && scores.rows == 1 && scores.keys.begin == 0)
    return absorb_lone_row<Isa>(scores.data, scores.keys.end, state);
  constexpr Real<Isa> hidden = -infinity<Real<Isa>>;
  const DecodeTile<Real<Isa>> tile = scores;
  const Softmax<Real<Isa>> softmax = state;
  const int begin = tile.keys.begin / Isa::lanes * Isa::lanes;
  const auto end = static_cast<int>(round_up(tile.keys.end, Isa::lanes));
  if (tile.keys.size() < end - begin) {
    const Vec<Isa> numbers = lane_numbers<Isa>();
    const auto first_seen = static_cast<Real<Isa>>(tile.keys.begin - begin);
    const auto last_seen = static_cast<Real<Isa>>(tile.keys.end - 1 - (end - Isa::lanes));
    for (int row = 0; row < tile.rows; ++row) {
      Real<Isa>* first = tile.row(row) + begin;
      Real<Isa>* last = tile.row(row) + end - Isa::lanes;
      store<Isa>(numbers < first_seen ? Isa::broadcast(hidden) : load<Isa>(first), first);
      store<Isa>(numbers > last_seen ? Isa::broadcast(hidden) : load<Isa>(last), last);
    }
  }
  const auto larger = [](Vec<Isa> a, Vec<Isa> b) { return Isa::max(a, b); };
  Real<Isa> origins[strip_rows<Isa>];
  for (int row = 0; row < tile.rows; ++row) {
    Vec<Isa> top = Isa::broadcast(softmax.max[row]);
    for (int key = begin; key < end; key += Isa::lanes)
      top = larger(top, load<Isa>(tile.row(row) + key));
    const Real<Isa> max = across_lanes<Isa>(top, larger)[0];
    origins[row] = max == hidden ? 0 : max;
    softmax.rescale[row] = exp<Isa>(Isa::broadcast(softmax.max[row] - origins[row]))[0];
    softmax.max[row] = max;
  }
  for (int row = 0; row < tile.rows; ++row) {
    const Vec<Isa> origin = Isa::broadcast(origins[row]);
    Vec<Isa> sum{};
    for (int key = begin; key < end; key += Isa::lanes) {
      const Vec<Isa> weight = exp<Isa>(load<Isa>(tile.row(row) + key) - origin);
      store<Isa>(weight, tile.row(row) + key);
      sum += weight;
    }
    if constexpr (!Invariant) {
      const Real<Isa> added = sum_lanes<Isa>(sum);
      softmax.sum[row] = softmax.sum[row] * softmax.rescale[row] + added;
      if (softmax.added != nullptr) softmax.added[row] = added;
    }
  }
  if constexpr (Invariant) sum_rows_in_order<Isa>(tile, softmax);
}

}  // namespace regard::cpu
