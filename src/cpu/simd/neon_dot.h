// NEON with `sdot`.
#pragma once

#include "cpu/simd/neon.h"

namespace regard::cpu::simd {

template <class Owner>
struct NeonDot : Neon<Owner> {
  static uint32x4_t dot_signed_bytes(uint32x4_t sums, uint32x4_t a, uint32x4_t b) {
    return vreinterpretq_u32_s32(
        vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b)));
  }
};

}  // namespace regard::cpu::simd
