// The options, each a pass over a tile of scores.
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
void sum_alibi(const ScoreTile<Real<Isa>>& d_scores, const Real<Isa>* positions,
               Real<Isa>* d_slopes) {
  const ScoreTile<Real<Isa>> tile = d_scores;
  for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
    Vec<Isa> sum{};
    for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
      const Vec<Isa> distance = load<Isa>(positions + lane) - static_cast<Real<Isa>>(key);
      sum = Isa::fma(load<Isa>(tile.data + key * strip_rows<Isa> + lane),
                     Isa::max(distance, -distance), sum);
    }
    store<Isa>(-sum, d_slopes + lane);
  }
}

template <class Isa>
void add_terms(const ScoreTile<Real<Isa>>& scores, const Real<Isa>* terms, int key_stride) {
  transform<Isa>(scores, [=](Vec<Isa> score, int key, int lane) {
    return score + load<Isa>(terms + key * key_stride + lane);
  });
}

template <class Isa>
void sum_terms(const ScoreTile<Real<Isa>>& d_scores, Real<Isa>* sums, int key_stride) {
  const ScoreTile<Real<Isa>> tile = d_scores;
  for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
    for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
      Real<Isa>* sum = sums + key * key_stride + lane;
      store<Isa>(load<Isa>(sum) + load<Isa>(tile.data + key * strip_rows<Isa> + lane), sum);
    }
  }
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
constexpr ScorePasses<Real<Isa>> score_passes{.softcap = softcap<Isa>,
                                              .add_bias = add_bias<Isa>,
                                              .add_alibi = add_alibi<Isa>,
                                              .sum_alibi = sum_alibi<Isa>,
                                              .add_terms = add_terms<Isa>,
                                              .sum_terms = sum_terms<Isa>,
                                              .hide = hide<Isa>};

}  // namespace regard::cpu
