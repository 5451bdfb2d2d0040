// The options, each a pass over a tile of scores, and the online softmax.
#pragma once

#include "cpu/kernels/math.h"

namespace regard::cpu {

/// Replaces each vector of the tile by `change(vector, key, first lane)`.
template <class Isa, class Change>
REGARD_INLINE void transform(const Tile<Real<Isa>> tile, const Change& change) {
  for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
    for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
      Real<Isa>* address = tile.data + key * strip_rows<Isa> + lane;
      store<Isa>(change(load<Isa>(address), key, lane), address);
    }
  }
}

template <class Isa>
void softcap(const Tile<Real<Isa>>& scores, Real<Isa> cap) {
  const Real<Isa> inverse = 1 / cap;
  transform<Isa>(scores, [=](Vec<Isa> score, int /*key*/, int /*lane*/) {
    return tanh<Isa>(score * inverse) * cap;
  });
}

template <class Isa>
void add_bias(const Tile<Real<Isa>>& scores, const Real<Isa>* bias) {
  transform<Isa>(scores, [=](Vec<Isa> score, int key, int lane) {
    const Vec<Isa> term = load<Isa>(bias + key * strip_rows<Isa> + lane);
    return term == -infinity<Real<Isa>> ? term : score + term;
  });
}

template <class Isa>
void add_alibi(const Tile<Real<Isa>>& scores, const Real<Isa>* slopes, const Real<Isa>* positions) {
  transform<Isa>(scores, [=](Vec<Isa> score, int key, int lane) {
    const Vec<Isa> distance = load<Isa>(positions + lane) - static_cast<Real<Isa>>(key);
    return Isa::fma(-load<Isa>(slopes + lane), Isa::max(distance, -distance), score);
  });
}

template <class Isa>
void hide(const Tile<Real<Isa>>& scores, const std::uint64_t* visible) {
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
void absorb(const Tile<Real<Isa>>& scores, const Softmax<Real<Isa>>& softmax) {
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

}  // namespace regard::cpu
