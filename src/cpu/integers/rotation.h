// The fixed rotation that spreads outliers over 64 channels: some signs change, and then comes a
// Hadamard transform. Weights and activations both get it, so their product is 64 times what it
// was.
#pragma once

#include "cpu/integers/codes.h"

namespace regard::cpu {

constexpr int rotation_elements = 64;

/// Without these, a mean that all channels share would gather in one. They are a bent function's,
/// which spreads it evenly.
constexpr auto rotation_signs = [] {
  std::array<std::uint32_t, rotation_elements> signs{};
  for (unsigned i = 0; i < signs.size(); ++i) signs[i] = std::popcount(i & i >> 3) % 2U << 31;
  return signs;
}();

/// The transform among whole vectors.
template <class Isa, int Count>
REGARD_INLINE void butterflies(Vec<Isa> (&values)[Count]) {
  REGARD_UNROLL
  for (int distance = 1; distance < Count; distance *= 2) {
    REGARD_UNROLL
    for (int pair = 0; pair < Count / 2; ++pair) {
      const int low = pair / distance * 2 * distance + pair % distance;
      const Vec<Isa> sum = values[low] + values[low + distance];
      values[low + distance] = values[low] - values[low + distance];
      values[low] = sum;
    }
  }
}

/// The transform among a vector's lanes.
template <class Isa, int Distance = 1>
REGARD_INLINE Vec<Isa> lane_butterflies(Vec<Isa> x) {
  if constexpr (Distance == Isa::lanes) {
    return x;
  } else {
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
      const Vec<Isa> signs{((Lane & Distance) == 0 ? 1.0F : -1.0F)...};
      return lane_butterflies<Isa, 2 * Distance>(Isa::fma(x, signs, swap_lanes<Isa, Distance>(x)));
    }(std::make_integer_sequence<int, Isa::lanes>());
  }
}

/// Of 64 neighbouring floats. With `Back`, it undoes the rotation but for the factor of 64.
template <class Isa, bool Back = false>
REGARD_INLINE void rotate_channels(const float* from,
                                   Vec<Isa> (&to)[rotation_elements / Isa::lanes]) {
  const auto with_signs = [](Vec<Isa> x, int v) __attribute__((always_inline)) {
    return from_bits<Isa>(bits_of<Isa>(x) ^
                          bits_of<Isa>(load<Isa>(&rotation_signs[v * Isa::lanes])));
  };
  REGARD_UNROLL
  for (int v = 0; v < rotation_elements / Isa::lanes; ++v) {
    const Vec<Isa> x = load<Isa>(from + v * Isa::lanes);
    to[v] = lane_butterflies<Isa>(Back ? x : with_signs(x, v));
  }
  butterflies<Isa>(to);
  if constexpr (Back) {
    for (int v = 0; v < rotation_elements / Isa::lanes; ++v) to[v] = with_signs(to[v], v);
  }
}

/// Of a vector's outputs in a panel, for 64 inputs.
template <class Isa>
void rotate_in_panel(float* first) {
  for (const int stride : {1, 8}) {
    for (int run = 0; run < 8; ++run) {
      const int start = stride == 1 ? 8 * run : run;
      Vec<Isa> values[8];
      REGARD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int input = start + i * stride;
        values[i] = from_bits<Isa>(bits_of<Isa>(load<Isa>(first + input * panel_columns)) ^
                                   (stride == 1 ? rotation_signs[input] : 0));
      }
      butterflies<Isa>(values);
      REGARD_UNROLL
      for (int i = 0; i < 8; ++i)
        store<Isa>(values[i], first + (start + i * stride) * panel_columns);
    }
  }
}

/// The larger magnitude in each lane. NaN counts as the largest.
template <class Isa>
REGARD_INLINE Vec<Isa> larger_magnitude(Vec<Isa> magnitude, Vec<Isa> x) {
  const auto own = reinterpret_cast<Ints<Isa>>(bits_of<Isa>(x) & 0x7fffffff);
  const auto other = reinterpret_cast<Ints<Isa>>(magnitude);
  return reinterpret_cast<Vec<Isa>>(own > other ? own : other);
}

/// A search for the largest magnitude starts here, so that one can divide by it.
constexpr float least_magnitude = 1e-30F;

}  // namespace regard::cpu
