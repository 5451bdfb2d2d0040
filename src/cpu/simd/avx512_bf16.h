// AVX-512 with the bfloat16 dot product. A pair is two bfloat16 values in one 32-bit lane.
#pragma once

#include "cpu/simd/avx512.h"

namespace regard::cpu::simd {

template <class Owner>
struct Avx512Bf16 : Avx512<Owner> {
  using Vec [[gnu::vector_size(64)]] = float;
  using Halves [[gnu::vector_size(64)]] = std::uint16_t;

  /// c + a.first · b.first + a.second · b.second, summed in float32.
  static Vec dot_pairs(Vec a, Vec b, Vec c) {
    return _mm512_dpbf16_ps(c, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }

  /// Rounds two vectors to bfloat16, one after the other.
  static Vec round_both(Vec first, Vec second) {
    return reinterpret_cast<Vec>(_mm512_cvtne2ps_pbh(second, first));
  }

  /// Rounds two vectors to bfloat16 and pairs them lane by lane.
  static Vec round_to_pairs(Vec first, Vec second) {
    constexpr Halves interleave{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const auto rounded = reinterpret_cast<__m512i>(round_both(first, second));
    return reinterpret_cast<Vec>(
        _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(interleave), rounded));
  }
};

}  // namespace regard::cpu::simd
