// The x86 intrinsics that the kernels use, in plain C++. SIMDe has most of them. The rest
// follow the pseudocode in Intel's manual.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/mul.h>
#include <simde/x86/avx512/packus.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sqrt.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>
#include <simde/x86/fma.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "base/elements.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)

using __m128i_u [[gnu::aligned(1)]] = __m128i;

namespace regard::software {

template <class To, class In, class Out, std::size_t Count, class From, class Function>
To map_lanes(From vector, const Function& function) {
  const auto in = std::bit_cast<std::array<In, Count>>(vector);
  std::array<Out, Count> out{};
  for (std::size_t lane = 0; lane < Count; ++lane) out[lane] = function(in[lane]);
  return std::bit_cast<To>(out);
}

/// Of unsigned bytes in `a` and signed ones in `b`. The sums wrap around.
template <class Vector>
[[gnu::noinline]] Vector dot_bytes(Vector sums, Vector a, Vector b) {
  auto lanes = std::bit_cast<std::array<std::uint32_t, sizeof sums / 4>>(sums);
  const auto left = std::bit_cast<std::array<std::uint8_t, sizeof a>>(a);
  const auto right = std::bit_cast<std::array<std::int8_t, sizeof b>>(b);
  for (std::size_t i = 0; i < sizeof a; ++i) lanes[i / 4] += left[i] * right[i];
  return std::bit_cast<Vector>(lanes);
}

inline float flush(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
}

}  // namespace regard::software

#ifndef _mm512_shuffle_f32x4  // SIMDe 0.7 lacks only the alias.
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#endif

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the masked form's arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe rounds the product before it adds.
#undef _mm512_fmadd_ps
[[gnu::noinline]] inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

#undef _mm256_fmadd_ps
[[gnu::noinline]] inline __m256 _mm256_fmadd_ps(__m256 a, __m256 b, __m256 c) {
  for (int lane = 0; lane < 8; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

inline __m256 _mm256_cvtph_ps(__m128i a) {
  return regard::software::map_lanes<__m256, regard::Float16, float, 8>(
      a, [](auto x) { return widen(x); });
}

inline __m128i _mm256_cvtps_ph(__m256 a, int /*to_nearest*/) {
  return regard::software::map_lanes<__m128i, float, regard::Float16, 8>(a,
                                                                         regard::round_to_float16);
}

// SIMDe reads the lanes that the mask leaves out, which may lie past the end of a page.
#undef _mm256_maskload_ps
inline __m256 _mm256_maskload_ps(const float* address, __m256i mask) {
  const auto wanted = std::bit_cast<std::array<std::int32_t, 8>>(mask);
  std::array<float, 8> lanes{};
  for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
    if (wanted[lane] < 0)
      lanes[lane] = regard::read<float>(reinterpret_cast<const std::byte*>(address) + 4 * lane);
  }
  return std::bit_cast<__m256>(lanes);
}

#define _mm256_dpbusd_avx_epi32 regard::software::dot_bytes
#define _mm512_dpbusd_epi32 regard::software::dot_bytes

#undef _mm512_castsi256_si512
inline __m512i _mm512_castsi256_si512(__m256i a) {
  return std::bit_cast<__m512i>(
      std::array<std::array<char, 32>, 2>{std::bit_cast<std::array<char, 32>>(a)});
}

inline __m512i _mm512_cvtepi8_epi32(__m128i a) {
  return regard::software::map_lanes<__m512i, std::int8_t, std::int32_t, 16>(
      a, [](auto x) { return x; });
}

inline __m512 _mm512_cvtepi32_ps(__m512i a) {
  return regard::software::map_lanes<__m512, std::int32_t, float, 16>(
      a, [](auto x) { return static_cast<float>(x); });
}

inline __m256i _mm512_cvtepi32_epi16(__m512i a) {
  return regard::software::map_lanes<__m256i, std::uint32_t, std::uint16_t, 16>(
      a, [](auto x) { return x & 0xffff; });
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  return regard::software::map_lanes<__m512, regard::Float16, float, 16>(
      a, [](auto x) { return widen(x); });
}

inline __m256i _mm512_cvtps_ph(__m512 a, int /*to_nearest*/) {
  return regard::software::map_lanes<__m256i, float, regard::Float16, 16>(a,
                                                                          regard::round_to_float16);
}

#ifndef _MM_FROUND_NO_EXC
#define _MM_FROUND_NO_EXC 8
#endif

[[gnu::noinline]] inline __m512 _mm512_reduce_ps(__m512 a, int /*downwards*/) {
  return regard::software::map_lanes<__m512, float, float, 16>(
      a, [](float x) { return std::isinf(x) ? 0 : std::min(x - std::floor(x), 1 - 0x1p-24F); });
}

[[gnu::noinline]] inline __m512 _mm512_scalef_ps(__m512 a, __m512 b) {
  for (int lane = 0; lane < 16; ++lane) {
    const auto power = static_cast<int>(std::floor(std::fmin(std::fmax(b[lane], -999), 999)));
    a[lane] = std::isnan(b[lane]) ? b[lane] : regard::software::flush(std::ldexp(a[lane], power));
  }
  return a;
}

/// The kernels' masks are always the first few bytes.
[[gnu::noinline]] inline __m512i _mm512_maskz_loadu_epi8(std::uint64_t mask, const void* address) {
  __m512i vector{};
  std::memcpy(&vector, address, std::countr_one(mask));
  return vector;
}

[[gnu::noinline]] inline void _mm512_mask_storeu_epi8(void* address, std::uint64_t mask,
                                                      __m512i a) {
  std::memcpy(address, &a, std::countr_one(mask));
}

/// The second operand gives the low half.
inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  return regard::software::map_lanes<__m512bh, float, regard::BFloat16, 32>(
      std::array<std::array<float, 16>, 2>{std::bit_cast<std::array<float, 16>>(low),
                                           std::bit_cast<std::array<float, 16>>(high)},
      [](float x) { return regard::round_to_bfloat16(regard::software::flush(x)); });
}

/// The odd element's product is added first. Subnormals are zero going in and coming out.
[[gnu::noinline]] inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  using regard::software::flush;
  const auto element = [](__m512bh pairs, int index) {
    return flush(widen(std::bit_cast<std::array<regard::BFloat16, 32>>(pairs)[index]));
  };
  for (int lane = 0; lane < 16; ++lane) {
    for (const int index : {2 * lane + 1, 2 * lane}) {
      sum[lane] = flush(std::fma(element(a, index), element(b, index), flush(sum[lane])));
    }
  }
  return sum;
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
