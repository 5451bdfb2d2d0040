// Quantises a token's activations, from its own values alone. A NaN or an infinity reaches the
// scale.
#pragma once

#include "cpu/integers/rotation.h"

namespace regard::cpu {

/// A segment's floats in whole units, and rotated if the weights are.
template <class Isa, bool Rotates>
struct PreparedSegment {
  alignas(cache_line) float own[segment_elements];
  const float* values;
  int padded;
  /// Only of rotated values.
  Vec<Isa> largest = Isa::broadcast(least_magnitude);

  REGARD_INLINE PreparedSegment(const float* x, int width)
      : values(x), padded(static_cast<int>(round_up(width, rotation_elements))) {
    if (padded != width) {
      std::memset(own, 0, sizeof own);
      values = static_cast<const float*>(std::memcpy(own, x, width * sizeof(float)));
    }
    if constexpr (Rotates) {
      const float* from = values;
      Vec<Isa> most = largest;
      for (int first = 0, end = padded; first < end; first += rotation_elements) {
        Vec<Isa> rotated[rotation_elements / Isa::lanes];
        rotate_channels<Isa>(from + first, rotated);
        REGARD_UNROLL
        for (int v = 0; v < rotation_elements / Isa::lanes; ++v) {
          most = larger_magnitude<Isa>(most, rotated[v]);
          store<Isa>(rotated[v], own + first + v * Isa::lanes);
        }
      }
      largest = most;
      values = own;
    }
  }
};

/// Sets the scale that makes the largest lane `Largest`, and returns its inverse.
template <class Isa, int Largest = 127>
REGARD_INLINE Vec<Isa> choose_scale(Vec<Isa> magnitudes, float& scale) {
  const float most =
      across_lanes<Isa>(magnitudes, [](Vec<Isa> a, Vec<Isa> b) __attribute__((always_inline)) {
        return larger_magnitude<Isa>(a, b);
      })[0];
  scale = most * (1.0F / Largest);
  return Isa::broadcast(Largest / most);
}

template <class Isa>
REGARD_INLINE Vec<Isa> add_as_integers(Vec<Isa> a, Vec<Isa> b) {
  return from_bits<Isa>(bits_of<Isa>(a) + bits_of<Isa>(b));
}

/// The terms are what the kernels need of a block's sum of codes, for a format's zero or offset.
template <class Isa, Scaling How, int Zero>
struct ActivationQuantiser {
  static constexpr bool rotates = How == Scaling::segment || How == Scaling::nested;
  static constexpr int lanes = Isa::lanes;
  static constexpr int vectors = rotation_elements / lanes;

  static void quantise(const float* x, int width, QuantisedSegment& to) {
    const PreparedSegment<Isa, rotates> prepared(x, width);
    const float* values = prepared.values;
    const int padded = prepared.padded;
    const Vec<Isa> factor =
        rotates ? choose_scale<Isa>(prepared.largest, to.scales[0]) : Vec<Isa>{};
    Bits<Isa> total{};
    for (int first = 0; first < padded; first += rotation_elements) {
      total += round_two_blocks(values + first, first / block_elements, factor, to);
    }
    if constexpr (How == Scaling::segment && Zero != 0) to.terms[0] = -Zero * sum_of(total, padded);
    if constexpr (How == Scaling::segment && Zero == 0) to.terms[0] = 0;
  }

 private:
  /// Of `count` shifted codes, which the lanes have added up.
  REGARD_INLINE static std::uint32_t sum_of(Bits<Isa> sums, int count) {
    const Vec<Isa> all = across_lanes<Isa>(
        from_bits<Isa>(sums), [](Vec<Isa> a, Vec<Isa> b) __attribute__((always_inline)) {
          return add_as_integers<Isa>(a, b);
        });
    return bits_of<Isa>(all)[0] - count * std::bit_cast<std::uint32_t>(rounding_shifter);
  }

  /// Returns the sum of the shifted codes.
  REGARD_INLINE static Bits<Isa> round_two_blocks(const float* x, int block, Vec<Isa> factor,
                                                  QuantisedSegment& to) {
    constexpr int group = How == Scaling::half_block ? block_elements / 2 : block_elements;
    Bits<Isa> codes[vectors / 4][4];
    Bits<Isa> total{};
    REGARD_UNROLL
    for (int first = 0; first < rotation_elements; first += group) {
      float& scale = to.scales[block + first / block_elements];
      if (!rotates && first % block_elements == 0) {
        Vec<Isa> largest = Isa::broadcast(least_magnitude);
        REGARD_UNROLL
        for (int i = 0; i < block_elements; i += lanes) {
          largest = larger_magnitude<Isa>(largest, load<Isa>(x + first + i));
        }
        factor = choose_scale<Isa>(largest, scale);
      }
      Bits<Isa> sums{};
      REGARD_UNROLL
      for (int v = first / lanes; v < (first + group) / lanes; ++v) {
        sums += codes[v / 4][v % 4] = bits_of<Isa>(
            Isa::fma(load<Isa>(x + v * lanes), factor, Isa::broadcast(rounding_shifter)));
      }
      total += sums;
      std::uint32_t& term = to.terms[(block * block_elements + first) / group];
      if constexpr (How == Scaling::nested) {
        term = sum_of(sums, group);
      } else if constexpr (How == Scaling::affine) {
        term = std::bit_cast<std::uint32_t>(
            scale * static_cast<float>(static_cast<std::int32_t>(sum_of(sums, group))));
      } else if constexpr (How != Scaling::segment) {
        term = -Zero * sum_of(sums, group);
      }
    }
    REGARD_UNROLL
    for (int i = 0; i < vectors / 4; ++i) {
      Isa::store_low_bytes(codes[i], to.codes + block * block_elements + i * 4 * lanes);
    }
    return total;
  }
};

}  // namespace regard::cpu
