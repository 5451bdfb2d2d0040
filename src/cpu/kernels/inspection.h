// From scores to final weights, and the sums that describe them.
#pragma once

#include "cpu/kernels/math.h"

namespace regard::cpu {

template <class Isa>
void weigh(const ScoreTile<Real<Isa>>& scores, const Weighing<Real<Isa>>& rows) {
  const ScoreTile<Real<Isa>> tile = scores;
  for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
    const Vec<Isa> max = load<Isa>(rows.max + lane);
    const Vec<Isa> normaliser = load<Isa>(rows.normaliser + lane);
    Vec<Isa> ahead = load<Isa>(rows.positions + lane) - static_cast<Real<Isa>>(tile.keys.begin);
    Vec<Isa> exponents{};
    Vec<Isa> distances{};
    Vec<Isa> top{};
    for (int key = tile.keys.begin; key < tile.keys.end; ++key, ahead -= 1) {
      Real<Isa>* address = tile.data + key * strip_rows<Isa> + lane;
      const Vec<Isa> score = load<Isa>(address);
      const Vec<Isa> exponent = score - max;
      const Vec<Isa> weight =
          score == -infinity<Real<Isa>> ? Vec<Isa>{} : exp<Isa>(exponent) * normaliser;
      store<Isa>(weight, address);
      exponents = Isa::fma(weight, weight == 0 ? Vec<Isa>{} : exponent, exponents);
      distances = Isa::fma(weight, Isa::max(ahead, -ahead), distances);
      top = Isa::max(top, weight);
    }
    store<Isa>(exponents, rows.exponents + lane);
    store<Isa>(distances, rows.distances + lane);
    store<Isa>(top, rows.top + lane);
  }
}

template <class Isa>
void add_columns(const ScoreTile<Real<Isa>>& weights, Real<Isa>* sums) {
  const ScoreTile<Real<Isa>> tile = weights;
  for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
    Vec<Isa> sum = load<Isa>(sums + key * Isa::lanes);
    for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
      sum += load<Isa>(tile.data + key * strip_rows<Isa> + lane);
    }
    store<Isa>(sum, sums + key * Isa::lanes);
  }
}

}  // namespace regard::cpu
