// AVX-512 F, BW, DQ and VL. portable.h says what each operation means.
#pragma once

#include "cpu/prelude.h"

namespace regard::cpu::simd {

/// Several targets compile this with different features. `Owner` keeps their copies apart.
template <class Owner>
struct Avx512 {
  using Real = float;
  using Word = std::uint32_t;
  using Vec [[gnu::vector_size(64)]] = float;
  using Bits [[gnu::vector_size(64)]] = std::uint32_t;
  using Wide [[gnu::vector_size(64)]] = std::uint64_t;
  static constexpr int lanes = 16;

  static Vec broadcast(float value) { return _mm512_set1_ps(value); }
  static Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
  static Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
  static Vec sqrt(Vec a) { return _mm512_sqrt_ps(a); }
  static Wide multiply_low_halves(Wide a, Wide b) {
    return reinterpret_cast<Wide>(
        _mm512_mul_epu32(reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
  }

  /// x - floor(x), and a · 2^floor(x). An ISA that has these gets a shorter `exp`.
  static Vec fraction(Vec x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  }
  static Vec scale(Vec a, Vec x) { return _mm512_scalef_ps(a, x); }

  static Vec load_part(const std::byte* address, int bytes) {
    return reinterpret_cast<Vec>(_mm512_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, address));
  }
  static void store_part(Vec vector, std::byte* address, int bytes) {
    _mm512_mask_storeu_epi8(address, (std::uint64_t{1} << bytes) - 1,
                            reinterpret_cast<__m512i>(vector));
  }

  static Vec load(BFloat16 /*type*/, const std::byte* address) {
    // One shuffle in place of a widening and a shift.
    constexpr Bits sources = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return reinterpret_cast<Vec>(
        _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, reinterpret_cast<__m512i>(sources),
                                       _mm512_castsi256_si512(load_half(address))));
  }
  static Vec load(Float16 /*type*/, const std::byte* address) {
    return _mm512_cvtph_ps(load_half(address));
  }
  static Vec load(std::int8_t /*type*/, const std::byte* address) {
    __m128i codes;
    std::memcpy(&codes, address, sizeof codes);
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes));
  }

  static void store(BFloat16 /*type*/, Vec vector, std::byte* address) {
    const auto bits = reinterpret_cast<Bits>(vector);
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    const auto words = reinterpret_cast<__m512i>(vector == vector ? rounded : Bits{} + 0x7fc0);
    store_half(_mm512_cvtepi32_epi16(words), address);
  }
  static void store(Float16 /*type*/, Vec vector, std::byte* address) {
    store_half(_mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT), address);
  }

  static Bits multiply_bytes(Bits a, Bits b) { return bits(_mm512_maddubs_epi16(raw(a), raw(b))); }
  static Bits multiply_halves(Bits a, Bits b) { return bits(_mm512_madd_epi16(raw(a), raw(b))); }

  static Bits look_up(const std::uint8_t (&table)[16], Bits indices) {
    __m128i quarter;
    std::memcpy(&quarter, table, sizeof quarter);
    return bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(quarter), raw(indices)));
  }

  static void store_low_bytes(const Bits (&vectors)[4], std::int8_t* to) {
    const auto pack = [&](int i) {
      return _mm512_packus_epi32(raw(vectors[i] & 0xff), raw(vectors[i + 1] & 0xff));
    };
    const Bits mixed = bits(_mm512_packus_epi16(pack(0), pack(2)));
    const Bits ordered =
        __builtin_shufflevector(mixed, mixed, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    std::memcpy(to, &ordered, sizeof ordered);
  }

  REGARD_INLINE static void transpose(Vec (&rows)[lanes]) {
    Vec quads[lanes];  // 4 × 4 transposes within each 128-bit quarter
    REGARD_UNROLL
    for (int i = 0; i < lanes; i += 4) {
      const Vec low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
      const Vec high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
      const Vec low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
      const Vec high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
      quads[i] = _mm512_shuffle_ps(low01, low23, 0x44);
      quads[i + 1] = _mm512_shuffle_ps(low01, low23, 0xee);
      quads[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
      quads[i + 3] = _mm512_shuffle_ps(high01, high23, 0xee);
    }
    REGARD_UNROLL
    for (int i = 0; i < 4; ++i) {  // and then of the quarters themselves
      const Vec even01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
      const Vec odd01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xdd);
      const Vec even23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
      const Vec odd23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xdd);
      rows[i] = _mm512_shuffle_f32x4(even01, even23, 0x88);
      rows[i + 4] = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
      rows[i + 8] = _mm512_shuffle_f32x4(even01, even23, 0xdd);
      rows[i + 12] = _mm512_shuffle_f32x4(odd01, odd23, 0xdd);
    }
  }

 protected:
  static __m512i raw(Bits vector) { return reinterpret_cast<__m512i>(vector); }
  static Bits bits(__m512i vector) { return reinterpret_cast<Bits>(vector); }

 private:
  static __m256i load_half(const std::byte* address) {
    __m256i half;
    std::memcpy(&half, address, sizeof half);
    return half;
  }
  static void store_half(__m256i half, std::byte* address) {
    std::memcpy(address, &half, sizeof half);
  }
};

}  // namespace regard::cpu::simd
