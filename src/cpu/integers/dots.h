// Exact dot products of weights' codes and activations, by the best means that an ISA has for codes
// up to some size. None of them can saturate.
#pragma once

#include "cpu/integers/codes.h"

namespace regard::cpu {

enum class Dot : std::uint8_t {
  /// One operation of the ISA, on unsigned or on signed codes.
  bytes,
  signed_bytes,
  /// The others sum a run of products in each 16-bit half of a lane. For 4 bits that is a block's.
  four_bits,
  five_bits,
  six_bits,
  /// For 8 bits it takes bounded_activations.h, or else a product for each nibble.
  bounded,
  nibbles,
};

template <class Isa>
constexpr bool has_dot = requires { Isa::dot_bytes; };
template <class Isa>
constexpr bool has_signed_dot = requires { Isa::dot_signed_bytes; };

template <class Isa>
constexpr Dot dot_for(int largest, bool sensitive = false) {
  if (has_dot<Isa>) return Dot::bytes;
  if (has_signed_dot<Isa>) return Dot::signed_bytes;
  if (sensitive) return Dot::nibbles;
  if (largest < 16) return Dot::four_bits;
  return largest < 32 ? Dot::five_bits : largest < 64 ? Dot::six_bits : Dot::bounded;
}

/// Whether codes of 8 bits must first have 128 taken off.
template <class Isa>
constexpr bool is_centred(int largest) {
  return largest >= 128 && has_signed_dot<Isa>;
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

  /// Adds the products of `Steps` steps from `first` on, of `codes(v, step)` and the rows'
  /// segments. `Dot::four_bits` leaves two sums in each lane.
  template <int Steps, class Load>
  REGARD_INLINE static void add(const Load& codes, const QuantisedSegment* a, int first,
                                Sums& sums) {
    if constexpr (Rows % 2 == 0 && requires { Isa::dot_matrices; }) {
      add_matrices<Steps>(codes, a->codes + 4 * first, sums);
    } else if constexpr (Kind <= Dot::four_bits) {
      add_steps<Steps>(codes, a->codes + 4 * first, 0, sums);
    } else if constexpr (Kind == Dot::nibbles) {
      REGARD_UNROLL
      for (int shift = 0; shift < 8; shift += 4) {
        // Otherwise the two turns share their loads, which spill. That takes half as long again.
        asm volatile("" ::: "memory");
        Sums halves{};
        add_steps<Steps>(
            [&](int v, int step)
                __attribute__((always_inline)) { return codes(v, step) >> shift & low_nibbles; },
            a->codes + 4 * first, 0, halves);
        each([&](int row, int v) __attribute__((always_inline)) {
          sums[row][v] +=
              Isa::multiply_halves(halves[row][v], Bits<Isa>{} + (0x00010001U << shift));
        });
      }
    } else {
      constexpr int run = Kind == Dot::six_bits ? 2 : 4;
      REGARD_UNROLL
      for (int step = 0; step < Steps; step += run) {
        const auto term = [&](int row, int which,
                              std::uint32_t usual) __attribute__((always_inline)) {
          return Kind == Dot::bounded
                     ? broadcast_word<Isa>(&a[row].terms[first / 2] + step / 2 + which)
                     : Bits<Isa>{} + usual;
        };
        Sums halves;
        each([&](int row, int v)
                 __attribute__((always_inline)) { halves[row][v] = term(row, 0, 0); });
        add_steps<run>(codes, a->codes + 4 * first, step, halves);
        each([&](int row, int v) __attribute__((always_inline)) {
          sums[row][v] += Isa::multiply_halves(halves[row][v], term(row, 1, 0x00010001));
        });
      }
    }
  }

  /// What `add` has made of zeros, times a factor below 2^15 in each lane.
  REGARD_INLINE static Bits<Isa> times(Bits<Isa> sum, Bits<Isa> factor) {
    if constexpr (Kind == Dot::four_bits) {
      return Isa::multiply_halves(sum, factor | factor << 16);
    } else {
      return sum * factor;
    }
  }

  /// Of two numbers that fit in 16 bits.
  REGARD_INLINE static Bits<Isa> small_product(Bits<Isa> a, Bits<Isa> b) {
    if constexpr (requires { Isa::multiply_halves; }) {
      return Isa::multiply_halves(a & 0xffff, b);
    } else {
      return a * b;
    }
  }

  REGARD_INLINE static Bits<Isa> apply(Bits<Isa> sum, Bits<Isa> weights, Bits<Isa> x) {
    if constexpr (Kind == Dot::bytes) {
      return Isa::dot_bytes(sum, weights, x);
    } else if constexpr (Kind == Dot::signed_bytes) {
      return Isa::dot_signed_bytes(sum, weights, x);
    } else {
      return reinterpret_cast<Bits<Isa>>(
          reinterpret_cast<Halves<Isa>>(sum) +
          reinterpret_cast<Halves<Isa>>(Isa::multiply_bytes(weights, x)));
    }
  }

 private:
  template <int Steps, class Load>
  REGARD_INLINE static void add_steps(const Load& codes, const std::int8_t* a, int first,
                                      Sums& sums) {
    REGARD_UNROLL
    for (int step = first; step < first + Steps; ++step) {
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
