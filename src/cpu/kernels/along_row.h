// Walks along rows of float32 whose width need not be whole vectors.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

template <class Isa>
struct WholeVector {
  int column;

  REGARD_INLINE Vec<Isa> load(const float* row, float /*spare*/ = 0) const {
    return cpu::load<Isa>(row + column);
  }
  REGARD_INLINE void store(Vec<Isa> vector, float* row) const {
    cpu::store<Isa>(vector, row + column);
  }
};

template <class Isa>
struct LastVector {
  int column;
  int count;

  /// Lanes past the end of the row are `spare`.
  [[gnu::noinline]] Vec<Isa> load(const float* row, float spare = 0) const {
    Vec<Isa> vector = Isa::broadcast(spare);
    std::memcpy(&vector, row + column, count * sizeof(float));
    return vector;
  }
  [[gnu::noinline]] void store(Vec<Isa> vector, float* row) const {
    std::memcpy(row + column, &vector, count * sizeof(float));
  }
};

/// Calls `visit(at)` for each vector, where `at` loads from and stores to any row of that width.
template <class Isa, class Visit>
REGARD_INLINE void along_row(int width, const Visit& visit) {
  int column = 0;
  for (; column + Isa::lanes <= width; column += Isa::lanes) visit(WholeVector<Isa>{column});
  if (column < width) visit(LastVector<Isa>{column, width - column});
}

/// The sum over a row of `term(at)`, whose spare lanes must be 0.
template <class Isa, class Term>
REGARD_INLINE float sum_along_row(int width, const Term& term) {
  Vec<Isa> sums[2] = {};  // Used in turn, which halves the wait for each addition.
  along_row<Isa>(width, [&](const auto at) __attribute__((always_inline)) {
    const Vec<Isa> next = sums[0] + term(at);
    sums[0] = sums[1];
    sums[1] = next;
  });
  return sum_lanes<Isa>(sums[0] + sums[1]);
}

}  // namespace regard::cpu
