// AArch64's Advanced SIMD. portable.h says what each operation means.
#pragma once

#include "cpu/prelude.h"

namespace regard::cpu::simd {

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
