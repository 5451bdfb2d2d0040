// The options, each a pass over a tile of scores, and the online softmax.
#pragma once

#include "cpu/kernels/math.h"

namespace regard::cpu {

/// Replaces each vector of the tile by `change(vector, key, first lane)`.
template <class Isa, class Change>
REGARD_INLINE void transform(const ScoreTile<Real<Isa>> tile, const Change& change) {
  for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
    for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
      Real<Isa>* address = tile.data + key * strip_rows<Isa> + lane;
      store<Isa>(change(load<Isa>(address), key, lane), address);
    }
  }
}

template <class Isa>
void softcap(const ScoreTile<Real<Isa>>& scores, Real<Isa> cap) {
  const Real<Isa> inverse = 1 / cap;
  transform<Isa>(scores, [=](Vec<Isa> score, int /*key*/, int /*lane*/) {
    return tanh<Isa>(score * inverse) * cap;
  });
}

template <class Isa>
void add_bias(const ScoreTile<Real<Isa>>& scores, const Real<Isa>* bias) {
  transform<Isa>(scores, [=](Vec<Isa> score, int key, int lane) {
    const Vec<Isa> term = load<Isa>(bias + key * strip_rows<Isa> + lane);
    return term == -infinity<Real<Isa>> ? term : score + term;
  });
}

template <class Isa>
void add_alibi(const ScoreTile<Real<Isa>>& scores, const Real<Isa>* slopes,
               const Real<Isa>* positions) {
  transform<Isa>(scores, [=](Vec<Isa> score, int key, int lane) {
    const Vec<Isa> distance = load<Isa>(positions + lane) - static_cast<Real<Isa>>(key);
    return Isa::fma(-load<Isa>(slopes + lane), Isa::max(distance, -distance), score);
  });
}

template <class Isa>
void hide(const ScoreTile<Real<Isa>>& scores, const std::uint64_t* visible) {
  using Word = typename Isa::Word;
  constexpr int word_keys = 8 * sizeof(Word);
  const Vec<Isa> hidden = Isa::broadcast(-infinity<Real<Isa>>);
  const KeySpan keys = scores.keys;
  for (int lane = 0; lane < scores.vectors * Isa::lanes; lane += Isa::lanes) {
    Real<Isa>* column = scores.data + lane;
    for (int key = keys.begin; key < keys.end;) {
      Word words[Isa::lanes];
      for (int i = 0; i < Isa::lanes; ++i) words[i] = static_cast<Word>(visible[lane + i] >> key);
      Bits<Isa> bits = bits_of<Isa>(load<Isa>(words));
      for (const int end = std::min(key + word_keys, keys.end); key < end; ++key, bits >>= 1) {
        Real<Isa>* address = column + key * strip_rows<Isa>;
        store<Isa>((bits & 1) == 0 ? hidden : load<Isa>(address), address);
      }
    }
  }
}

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

/// `absorb` for a DecodeTile. Each stage is a loop of its own, so that the rows' latencies overlap.
template <class Isa>
void absorb_rows(const DecodeTile<Real<Isa>>& scores, const Softmax<Real<Isa>>& state) {
  constexpr Real<Isa> hidden = -infinity<Real<Isa>>;
  const DecodeTile<Real<Isa>> tile = scores;
  const Softmax<Real<Isa>> softmax = state;
  const int begin = tile.keys.begin / Isa::lanes * Isa::lanes;
  const auto end = static_cast<int>(round_up(tile.keys.end, Isa::lanes));
  if (tile.keys.size() < end - begin) {
    Vec<Isa> numbers{};
    for (int lane = 0; lane < Isa::lanes; ++lane) numbers[lane] = static_cast<Real<Isa>>(lane);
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
    const Real<Isa> added = sum_lanes<Isa>(sum);
    softmax.sum[row] = softmax.sum[row] * softmax.rescale[row] + added;
    if (softmax.added != nullptr) softmax.added[row] = added;
  }
}

}  // namespace regard::cpu
