// Exact dot products of weights' codes and activations, by the best means that an ISA has for codes
// up to some size. None of them can saturate.
#pragma once

#include "cpu/integers/codes.h"

namespace regard::cpu {

enum class Dot : std::uint8_t {
  /// One operation of the ISA, on unsigned or on signed codes.
  bytes,
  signed_bytes,
  /// Products of 4-bit codes, which a whole block can sum in 16 bits.
  halves,
  /// Products of 7-bit codes, of which two fit in 16 bits.
  pairs,
  /// Of 8-bit codes two fit only as magnitudes, so their signs move to the activations.
  magnitudes,
};

template <class Isa>
constexpr bool has_dot = requires { Isa::dot_bytes; };
template <class Isa>
constexpr bool has_signed_dot = requires { Isa::dot_signed_bytes; };

template <class Isa>
constexpr Dot dot_for(int largest) {
  if (has_dot<Isa>) return Dot::bytes;
  if (has_signed_dot<Isa>) return Dot::signed_bytes;
  return largest < 16 ? Dot::halves : largest < 128 ? Dot::pairs : Dot::magnitudes;
}

/// Whether codes of 8 bits must first have 128 taken off.
template <class Isa>
constexpr bool is_centred(int largest) {
  return largest >= 128 && !has_dot<Isa>;
}

/// A block of `Rows` tokens and `Vectors` vectors of outputs, whose sums stay in registers.
template <class Isa, Dot Kind, int Rows, int Vectors>
struct DotBlock {
  using Sums = Bits<Isa>[Rows][Vectors];

  template <class Visit>
  REGARD_INLINE static void each(const Visit& visit) {
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(row, v);
    }
  }

  /// Adds the products of `Steps` steps, from `codes(v, step)` and the first row's activations `a`.
  /// `Dot::halves` leaves two sums in each lane.
  template <int Steps, class Load>
  REGARD_INLINE static void add(const Load& codes, const std::int8_t* a, Sums& sums) {
    if constexpr (Rows % 2 == 0 && requires { Isa::dot_matrices; }) {
      return add_matrices<Steps>(codes, a, sums);
    }
    REGARD_UNROLL
    for (int step = 0; step < Steps; ++step) {
      Bits<Isa> weights[Vectors];
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = codes(v, step);
      REGARD_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Bits<Isa> x = broadcast_word<Isa>(a + row * sizeof(QuantisedSegment) + 4 * step);
        REGARD_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = apply(sums[row][v], weights[v], x);
          keep_in_register<Isa>(sums[row][v]);
        }
      }
    }
  }

  /// What `add` has made of zeros, times a factor below 2^15 in each lane.
  REGARD_INLINE static Bits<Isa> times(Bits<Isa> sum, Bits<Isa> factor) {
    if constexpr (Kind == Dot::halves) {
      return Isa::multiply_halves(sum, factor | factor << 16);
    } else {
      return sum * factor;
    }
  }

  REGARD_INLINE static Bits<Isa> apply(Bits<Isa> sum, Bits<Isa> weights, Bits<Isa> x) {
    const Bits<Isa> ones = Bits<Isa>{} + 0x00010001;
    if constexpr (Kind == Dot::bytes) {
      return Isa::dot_bytes(sum, weights, x);
    } else if constexpr (Kind == Dot::signed_bytes) {
      return Isa::dot_signed_bytes(sum, weights, x);
    } else if constexpr (Kind == Dot::halves) {
      return reinterpret_cast<Bits<Isa>>(
          reinterpret_cast<Halves<Isa>>(sum) +
          reinterpret_cast<Halves<Isa>>(Isa::multiply_bytes(weights, x)));
    } else if constexpr (Kind == Dot::pairs) {
      return sum + Isa::multiply_halves(Isa::multiply_bytes(weights, x), ones);
    } else {
      return sum + Isa::multiply_halves(Isa::multiply_bytes(Isa::with_signs(weights, weights),
                                                            Isa::with_signs(x, weights)),
                                        ones);
    }
  }

 private:
  /// `smmla` takes two rows, two outputs and two steps at once. The sums of a pair of rows are
  /// rearranged for it, and back.
  template <int Steps, class Load>
  REGARD_INLINE static void add_matrices(const Load& codes, const std::int8_t* a, Sums& sums) {
    const auto rearrange = [&](int row, int v) __attribute__((always_inline)) {
      if (row % 2 == 0) return;
      const Bits<Isa> first = __builtin_shufflevector(sums[row - 1][v], sums[row][v], 0, 1, 4, 5);
      sums[row][v] = __builtin_shufflevector(sums[row - 1][v], sums[row][v], 2, 3, 6, 7);
      sums[row - 1][v] = first;
    };
    each(rearrange);
    REGARD_UNROLL
    for (int step = 0; step < Steps; step += 2) {
      each([&](int row, int v) __attribute__((always_inline)) {
        const std::int8_t* pair = a + row / 2 * 2 * sizeof(QuantisedSegment) + 4 * step;
        const typename Isa::Wide x{read<std::uint64_t>(reinterpret_cast<const std::byte*>(pair)),
                                   read<std::uint64_t>(reinterpret_cast<const std::byte*>(pair) +
                                                       sizeof(QuantisedSegment))};
        const Bits<Isa> weights =
            row % 2 == 0 ? __builtin_shufflevector(codes(v, step), codes(v, step + 1), 0, 4, 1, 5)
                         : __builtin_shufflevector(codes(v, step), codes(v, step + 1), 2, 6, 3, 7);
        sums[row][v] = Isa::dot_matrices(sums[row][v], reinterpret_cast<Bits<Isa>>(x), weights);
      });
    }
    each(rearrange);
  }
};

}  // namespace regard::cpu
