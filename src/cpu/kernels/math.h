// Vector exp and tanh. The polynomials are minimax fits of relative error.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

/// e^x = power · 2^fraction, where `power` is a power of two and |fraction| ≤ 1/2.
template <class Isa>
struct SplitExponent {
  Vec<Isa> power;
  Vec<Isa> fraction;

  /// For x ≤ 0. Below about -87.7, and for -inf, `power` is exactly 0. NaN reaches `fraction`.
  REGARD_INLINE explicit SplitExponent(Vec<Isa> x) {
    // Adding this leaves the nearest integer, plus the exponent's bias, in a float's low bits.
    const Vec<Isa> shifter = Isa::broadcast(0x1.8p23F + 127);
    const Vec<Isa> log2e = Isa::broadcast(std::numbers::log2e_v<float>);
    x = Isa::max(Isa::broadcast(-88.0F), x);
    const Vec<Isa> shifted = Isa::fma(x, log2e, shifter);
    power = from_bits<Isa>(bits_of<Isa>(shifted) << 23);
    fraction = Isa::fma(x, log2e, shifter - shifted);
  }
};

template <class Isa, std::size_t Terms>
REGARD_INLINE Vec<Isa> polynomial(Vec<Isa> x, const float (&highest_first)[Terms]) {
  Vec<Isa> sum = Isa::broadcast(highest_first[0]);
  REGARD_UNROLL
  for (std::size_t term = 1; term < Terms; ++term) {
    sum = Isa::fma(sum, x, Isa::broadcast(highest_first[term]));
  }
  return sum;
}

/// e^x for x ≤ 0. It is exactly 1 at 0, exactly 0 on underflow, and NaN for NaN.
template <class Isa>
REGARD_INLINE Vec<Isa> exp(Vec<Isa> x) {
  if constexpr (std::is_same_v<Real<Isa>, double>) {
    for (int lane = 0; lane < Isa::lanes; ++lane) x[lane] = std::exp(x[lane]);
    return x;
  } else if constexpr (requires { Isa::scale(x, x); }) {
    // 2^f on [0, 1], to 8.3e-8. It takes 8 operations, where the other way takes 11.
    constexpr float terms[] = {0.00186713017F, 0.00901702978F, 0.0557999127F,
                               0.240164444F,   0.693151295F,   1};
    const Vec<Isa> exponent = x * std::numbers::log2e_v<float>;
    return Isa::scale(polynomial<Isa>(Isa::fraction(exponent), terms), exponent);
  } else {
    // 2^f on [-1/2, 1/2], to 9.2e-8
    constexpr float terms[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                               0.240222424F,   0.693147004F,   1};
    const SplitExponent<Isa> split(x);
    return split.power * polynomial<Isa>(split.fraction, terms);
  }
}

/// Accurate relative to the result also near 0, where a softcap leaves most scores.
template <class Isa>
REGARD_INLINE Vec<Isa> tanh(Vec<Isa> x) {
  if constexpr (std::is_same_v<Real<Isa>, double>) {
    for (int lane = 0; lane < Isa::lanes; ++lane) x[lane] = std::tanh(x[lane]);
    return x;
  } else {
    // (2^f - 1) / f on [-1/2, 1/2], to 1.1e-8
    constexpr float terms[] = {0.000154035122F, 0.00133907353F, 0.00961823761F,
                               0.0555035733F,   0.240226492F,   0.693147182F};
    constexpr std::uint32_t sign = 0x80000000;
    // With m = e^(-2|x|) - 1, tanh|x| = -m / (m + 2).
    const SplitExponent<Isa> split(from_bits<Isa>(bits_of<Isa>(x + x) | sign));
    const Vec<Isa> small = split.fraction * polynomial<Isa>(split.fraction, terms);
    const Vec<Isa> m = Isa::fma(split.power, small, split.power - 1);
    return from_bits<Isa>((bits_of<Isa>(m / (m + 2)) & ~sign) | (bits_of<Isa>(x) & sign));
  }
}

}  // namespace regard::cpu
