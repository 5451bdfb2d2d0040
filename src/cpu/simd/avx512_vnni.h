// AVX-512 with the dot product of bytes.
#pragma once

#include "cpu/simd/avx512.h"

namespace regard::cpu::simd {

template <class Owner>
struct Avx512Vnni : Avx512<Owner> {
  using Base = Avx512<Owner>;
  using Bits [[gnu::vector_size(64)]] = std::uint32_t;

  static Bits dot_bytes(Bits sums, Bits a, Bits b) {
    return Base::bits(_mm512_dpbusd_epi32(Base::raw(sums), Base::raw(a), Base::raw(b)));
  }
};

}  // namespace regard::cpu::simd
