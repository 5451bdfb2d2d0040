// NEON with `smmla`.
#pragma once

#include "cpu/simd/neon_dot.h"

namespace regard::cpu::simd {

template <class Owner>
struct NeonI8mm : NeonDot<Owner> {
  /// Each operand is two runs of eight signed bytes. Lane 2i + j of `sums` gains the dot product of
  /// run i of `a` and run j of `b`.
  static uint32x4_t dot_matrices(uint32x4_t sums, uint32x4_t a, uint32x4_t b) {
    return vreinterpretq_u32_s32(
        vmmlaq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b)));
  }
};

}  // namespace regard::cpu::simd
