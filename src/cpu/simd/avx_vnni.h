// AVX2 with the dot product of bytes.
#pragma once

#include "cpu/simd/avx2.h"

namespace regard::cpu::simd {

template <class Owner>
struct AvxVnni : Avx2<Owner> {
  using Base = Avx2<Owner>;
  using Bits [[gnu::vector_size(32)]] = std::uint32_t;

  static Bits dot_bytes(Bits sums, Bits a, Bits b) {
    return Base::bits(_mm256_dpbusd_avx_epi32(Base::raw(sums), Base::raw(a), Base::raw(b)));
  }
};

}  // namespace regard::cpu::simd
