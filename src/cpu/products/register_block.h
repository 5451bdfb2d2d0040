// The one matrix product: elements of A are broadcast from where they lie, rows of B are vectors,
// and a block of C stays in registers.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

template <class Isa>
struct FusedMultiplyAdd {
  using Unit = Real<Isa>;             // What one lane of an operand holds,
  static constexpr int products = 1;  // and how many terms of a sum that is.
  REGARD_INLINE static Vec<Isa> start(Vec<Isa> a, Vec<Isa> b) { return a * b; }
  REGARD_INLINE static Vec<Isa> apply(Vec<Isa> a, Vec<Isa> b, Vec<Isa> c) {
    return Isa::fma(a, b, c);
  }
};

/// A(row, step) is data[row · row_stride + step · step_stride].
template <class Unit>
struct Broadcasts {
  const Unit* data;
  std::ptrdiff_t row_stride;
  std::ptrdiff_t step_stride;
};

/// sums[row][v] = Σ_step A(row, step) · load_vector(b + step · pitch, v), over one step or more.
/// Unless it `Adds`, the first step sets the sums: clearing them first cost 4% on Zen 3.
template <class Isa, class Step, bool Adds = false, class Element, class Load, class Sum, int Rows,
          int Vectors, class Prefetch>
REGARD_INLINE void sum_in_registers(Broadcasts<typename Step::Unit> a, const Element* b,
                                    std::ptrdiff_t pitch, int steps, const Load& load_vector,
                                    Sum (&sums)[Rows][Vectors], Prefetch&& prefetch_line) {
  const auto step = [&]<bool First>() __attribute__((always_inline)) {
    Vec<Isa> lanes[Vectors];
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) lanes[v] = load_vector(b, v);
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec<Isa> element = Isa::broadcast(std::bit_cast<Real<Isa>>(a.data[row * a.row_stride]));
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] =
            First ? Step::start(element, lanes[v]) : Step::apply(element, lanes[v], sums[row][v]);
      }
    }
    prefetch_line();
    a.data += a.step_stride;
    b += pitch;
  };
  const auto* const end = a.data + steps * a.step_stride;
  if constexpr (!Adds) step.template operator()<true>();
  REGARD_PRAGMA(GCC unroll 2)
  while (a.data != end) step.template operator()<false>();
}

}  // namespace regard::cpu
