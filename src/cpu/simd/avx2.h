// AVX2 with FMA and F16C. portable.h says what each operation means.
#pragma once

#include "cpu/prelude.h"

namespace regard::cpu::simd {

/// Two targets compile this with different features. `Owner` keeps their copies apart.
template <class Owner>
struct Avx2 {
  using Real = float;
  using Word = std::uint32_t;
  using Vec [[gnu::vector_size(32)]] = float;
  using Bits [[gnu::vector_size(32)]] = std::uint32_t;
  using Wide [[gnu::vector_size(32)]] = std::uint64_t;
  static constexpr int lanes = 8;

  static Vec broadcast(float value) { return _mm256_set1_ps(value); }
  static Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
  static Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
  static Vec sqrt(Vec a) { return _mm256_sqrt_ps(a); }
  static Wide multiply_low_halves(Wide a, Wide b) {
    return reinterpret_cast<Wide>(
        _mm256_mul_epu32(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
  }

  static Vec load_part(const std::byte* address, int bytes) {
    Vec vector =
        _mm256_maskload_ps(reinterpret_cast<const float*>(address), first_lanes(bytes / 4));
    if (bytes % 4 == 0) return vector;
    const Bits last = Bits{} + read<std::uint16_t>(address + bytes - 2);
    return lane_numbers == static_cast<Word>(bytes / 4) ? reinterpret_cast<Vec>(last) : vector;
  }
  static void store_part(Vec vector, std::byte* address, int bytes) {
    _mm256_maskstore_ps(reinterpret_cast<float*>(address), first_lanes(bytes / 4), vector);
    if (bytes % 4 == 0) return;
    write(address + bytes - 2,
          static_cast<std::uint16_t>(reinterpret_cast<Bits>(vector)[bytes / 4]));
  }

  static Vec load(BFloat16 /*type*/, const std::byte* address) {
    // One shuffle in place of a widening and a shift. A source byte of 0x80 gives 0.
    constexpr Bits sources = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(address)),
                                                   reinterpret_cast<__m256i>(sources)));
  }
  static Vec load(Float16 /*type*/, const std::byte* address) {
    return _mm256_cvtph_ps(load_half(address));
  }
  static Vec load(std::int8_t /*type*/, const std::byte* address) {
    return _mm256_cvtepi32_ps(
        _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(address))));
  }

  static void store(BFloat16 /*type*/, Vec vector, std::byte* address) {
    const auto bits = reinterpret_cast<Bits>(vector);
    const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    const auto words = reinterpret_cast<__m256i>(vector == vector ? rounded : Bits{} + 0x7fc0);
    store_half(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)),
               address);
  }
  static void store(Float16 /*type*/, Vec vector, std::byte* address) {
    store_half(_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT), address);
  }

  /// The products of unsigned and signed bytes, summed in pairs. A sum past 16 bits saturates.
  static Bits multiply_bytes(Bits a, Bits b) { return bits(_mm256_maddubs_epi16(raw(a), raw(b))); }
  /// The products of signed 16-bit halves, summed in pairs.
  static Bits multiply_halves(Bits a, Bits b) { return bits(_mm256_madd_epi16(raw(a), raw(b))); }

  static Bits look_up(const std::uint8_t (&table)[16], Bits indices) {
    const __m128i half = load_half(reinterpret_cast<const std::byte*>(table));
    return bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(half), raw(indices)));
  }

  static void store_low_bytes(const Bits (&vectors)[4], std::int8_t* to) {
    const auto pack = [&](int i) {
      return _mm256_packus_epi32(raw(vectors[i] & 0xff), raw(vectors[i + 1] & 0xff));
    };
    const Bits mixed = bits(_mm256_packus_epi16(pack(0), pack(2)));
    const Bits ordered = __builtin_shufflevector(mixed, mixed, 0, 4, 1, 5, 2, 6, 3, 7);
    std::memcpy(to, &ordered, sizeof ordered);
  }

  REGARD_INLINE static void transpose(Vec (&rows)[lanes]) {
    Vec quads[lanes];  // 4 × 4 transposes within each 128-bit half
    REGARD_UNROLL
    for (int i = 0; i < lanes; i += 4) {
      const Vec low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
      const Vec high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
      const Vec low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
      const Vec high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
      quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
      quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
      quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
      quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
    REGARD_UNROLL
    for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
  }

 protected:
  static __m256i raw(Bits vector) { return reinterpret_cast<__m256i>(vector); }
  static Bits bits(__m256i vector) { return reinterpret_cast<Bits>(vector); }

 private:
  static constexpr Bits lane_numbers{0, 1, 2, 3, 4, 5, 6, 7};

  static __m256i first_lanes(int count) {
    return reinterpret_cast<__m256i>(lane_numbers < static_cast<Word>(count));
  }
  static __m128i load_half(const std::byte* address) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(address));
  }
  static void store_half(__m128i half, std::byte* address) {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(address), half);
  }
};

}  // namespace regard::cpu::simd
