// AArch64's Advanced SIMD. portable.h says what each operation means.
#pragma once

#include "cpu/prelude.h"

namespace regard::cpu::simd {

/// Several targets compile this with different features. `Owner` keeps their copies apart.
template <class Owner>
struct Neon {
  using Real = float;
  using Word = std::uint32_t;
  using Vec = float32x4_t;
  using Bits = uint32x4_t;
  using Wide = uint64x2_t;
  static constexpr int lanes = 4;

  static Vec broadcast(float value) { return vdupq_n_f32(value); }
  static Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
  static Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
  static Vec sqrt(Vec a) { return vsqrtq_f32(a); }
  static Wide multiply_low_halves(Wide a, Wide b) { return vmull_u32(vmovn_u64(a), vmovn_u64(b)); }

  static Vec load_part(const std::byte* address, int bytes) {
    Vec vector{};
    std::memcpy(&vector, address, bytes);
    return vector;
  }
  static void store_part(Vec vector, std::byte* address, int bytes) {
    std::memcpy(address, &vector, bytes);
  }

  static Vec load(BFloat16 /*type*/, const std::byte* address) {
    return vreinterpretq_f32_u32(vshll_n_u16(read<uint16x4_t>(address), 16));
  }
  static Vec load(Float16 /*type*/, const std::byte* address) {
    return vcvt_f32_f16(read<float16x4_t>(address));
  }
  static Vec load(std::int8_t /*type*/, const std::byte* address) {
    const int8x8_t codes = vcreate_s8(read<std::uint32_t>(address));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(codes))));
  }

  static void store(BFloat16 /*type*/, Vec vector, std::byte* address) {
    const Bits bits = vreinterpretq_u32_f32(vector);
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    write(address, vmovn_u32(vbslq_u32(vceqq_f32(vector, vector), rounded, vdupq_n_u32(0x7fc0))));
  }
  static void store(Float16 /*type*/, Vec vector, std::byte* address) {
    write(address, vcvt_f16_f32(vector));
  }

  /// As `dot_bytes`, with both operands signed.
  static Bits dot_signed_bytes(Bits sums, Bits a, Bits b) {
    const int8x16_t left = vreinterpretq_s8_u32(a);
    const int8x16_t right = vreinterpretq_s8_u32(b);
    // An activation is never -128, so two products fit in 16 bits.
    const int16x8_t pairs =
        vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
    return vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sums), pairs));
  }

  static Bits look_up(const std::uint8_t (&table)[16], Bits indices) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
  }

  static void store_low_bytes(const Bits (&vectors)[4], std::int8_t* to) {
    const auto halves = [&](int i) {
      return vreinterpretq_s8_u16(
          vuzp1q_u16(vreinterpretq_u16_u32(vectors[i]), vreinterpretq_u16_u32(vectors[i + 1])));
    };
    vst1q_s8(to, vuzp1q_s8(halves(0), halves(2)));
  }

  static void transpose(Vec (&rows)[lanes]) {
    const Vec low02 = vzip1q_f32(rows[0], rows[2]);
    const Vec high02 = vzip2q_f32(rows[0], rows[2]);
    const Vec low13 = vzip1q_f32(rows[1], rows[3]);
    const Vec high13 = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(low02, low13);
    rows[1] = vzip2q_f32(low02, low13);
    rows[2] = vzip1q_f32(high02, high13);
    rows[3] = vzip2q_f32(high02, high13);
  }
};

}  // namespace regard::cpu::simd
