// The sums over the lanes of many vectors at once, at one addition and two shuffles for each.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

/// Each input holds partial sums of `Keys` keys, and the result those of both inputs' keys. Once a
/// vector holds as many keys as it has lanes, the sums are whole and in order. All shuffles but the
/// last few stay within 128 bits, where they are cheapest.
template <class Isa, int Keys>
REGARD_INLINE Vec<Isa> join_sums(Vec<Isa> first, Vec<Isa> second) {
  constexpr int quad = std::min(4, Isa::lanes);
  constexpr int unit = Keys < quad ? 1 : quad;              // Lanes that move together,
  constexpr int segment = Keys < quad ? quad : Isa::lanes;  // and how far.
  constexpr auto even = [](int lane) {
    const int source = lane % segment / unit * 2 * unit + lane % unit;
    return source / segment * Isa::lanes + lane / segment * segment + source % segment;
  };
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(first, second, even(Lane)...) +
           __builtin_shufflevector(first, second, even(Lane) + unit...);
  }(std::make_integer_sequence<int, Isa::lanes>());
}

/// Joins `Count` vectors of `Keys` keys each.
template <class Isa, int Keys, int Count>
REGARD_INLINE Vec<Isa> join_all(const Vec<Isa>* sums) {
  if constexpr (Count == 1) {
    return sums[0];
  } else {
    return join_sums<Isa, Keys * Count / 2>(join_all<Isa, Keys, Count / 2>(sums),
                                            join_all<Isa, Keys, Count / 2>(sums + Count / 2));
  }
}

}  // namespace regard::cpu
