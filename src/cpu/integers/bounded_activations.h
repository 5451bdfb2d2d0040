// Activations for 8-bit weights on x86 without VNNI, whose product of bytes has only 16 bits.
//
// Over a run of 16 inputs, each 16-bit half of a lane sums the products of four pairs. Those eight
// activations share a whole factor of the scale, the least that keeps two bounds. A pair's codes
// sum to at most 128, so its product with unsigned weights cannot saturate. And all eight
// magnitudes sum to at most 255, so the product with centred weights fits, though it may wrap on
// the way.
//
// A run has two terms: what its halves start from, which centres the weights, and their factors.
#pragma once

#include "cpu/integers/activations.h"

namespace regard::cpu {

template <class Isa, Scaling How>
struct BoundedQuantiser {
  static void quantise(const float* x, int width, QuantisedSegment& to) {
    PreparedSegment<Isa, How == Scaling::segment> prepared(x, width);
    const float* values = prepared.values;
    const int runs = prepared.padded / run_elements;
    const int sharing = How == Scaling::segment ? runs : block_elements / run_elements;
    for (int first = 0; first < runs; first += sharing) {
      Vec<Isa> least[segment_elements / run_elements];
      Vec<Isa> largest = Isa::broadcast(least_magnitude);
      for (int run = 0; run < sharing; ++run) {
        least[run] = least_step(values + (first + run) * run_elements);
        largest = larger_magnitude<Isa>(largest, least[run]);
      }
      const Vec<Isa> inverse = choose_scale<Isa, largest_factor - 1>(
          largest, to.scales[first * run_elements / block_elements]);
      for (int run = first; run < first + sharing; ++run) {
        round_run(values + run * run_elements, least[run - first], inverse,
                  prepared.own + run * run_elements, &to.terms[2 * run]);
      }
    }
    for (int first = 0; first < runs * run_elements; first += 4 * Isa::lanes) {
      Bits<Isa> codes[4];
      std::memcpy(codes, prepared.own + first, sizeof codes);
      Isa::store_low_bytes(codes, to.codes + first);
    }
  }

 private:
  static constexpr int run_elements = 16;
  static constexpr int vectors = run_elements / Isa::lanes;
  /// A segment's 32 halves, times this, fit in 32 bits.
  static constexpr int largest_factor = 2047;

  /// Over the eight values of each lane's half.
  template <class Combine>
  REGARD_INLINE static Vec<Isa> across_half(const Vec<Isa> (&run)[vectors],
                                            const Combine& combine) {
    Vec<Isa> all =
        combine(run[0], vectors == 1 ? swap_lanes<Isa, Isa::lanes / 2>(run[0]) : run[vectors - 1]);
    all = combine(all, swap_lanes<Isa, 4>(all));
    return combine(all, swap_lanes<Isa, 1>(all));
  }

  /// Rounding may add a half to each magnitude.
  REGARD_INLINE static Vec<Isa> least_step(const float* x) {
    Vec<Isa> shares[vectors];
    Vec<Isa> pairs[vectors];
    REGARD_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const Vec<Isa> own = load<Isa>(x + v * Isa::lanes) * (1.0F / 127);
      const Vec<Isa> magnitude = larger_magnitude<Isa>(Vec<Isa>{}, own);
      shares[v] = magnitude;
      pairs[v] = larger_magnitude<Isa>(magnitude, own + swap_lanes<Isa, 1>(own));
    }
    const Vec<Isa> sum = across_half(
        shares, [](Vec<Isa> a, Vec<Isa> b) __attribute__((always_inline)) { return a + b; });
    const Vec<Isa> most =
        across_half(pairs, [](Vec<Isa> a, Vec<Isa> b)
                               __attribute__((always_inline)) { return Isa::max(a, b); });
    return larger_magnitude<Isa>(larger_magnitude<Isa>(Vec<Isa>{}, most), sum * (127.0F / 251));
  }

  REGARD_INLINE static void round_run(const float* x, Vec<Isa> least, Vec<Isa> inverse,
                                      float* shifted, std::uint32_t* terms) {
    const Vec<Isa> factor = Isa::fma(least, inverse, Isa::broadcast(rounding_shifter + 1));
    const Vec<Isa> own = inverse / (factor - rounding_shifter);
    Vec<Isa> codes[vectors];
    REGARD_UNROLL
    for (int v = 0; v < vectors; ++v) {
      codes[v] = Isa::fma(load<Isa>(x + v * Isa::lanes), own, Isa::broadcast(rounding_shifter));
      store<Isa>(codes[v], shifted + v * Isa::lanes);
    }
    const Vec<Isa> sum =
        across_half(codes, [](Vec<Isa> a, Vec<Isa> b) __attribute__((always_inline)) {
          return add_as_integers<Isa>(a, b);
        });
    const auto both = reinterpret_cast<Halves<Isa>>((-(bits_of<Isa>(sum) << 7) & 0xffff) |
                                                    bits_of<Isa>(factor) << 16);
    const auto words = __builtin_shufflevector(both, both, 0, 4, 1, 5);
    std::memcpy(terms, &words, sizeof words);
  }
};

}  // namespace regard::cpu
