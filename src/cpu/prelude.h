// Every target includes this first, before it widens the instruction set.
//
// The linker keeps one copy of each inline function. Were a shared one compiled under a wide
// target, that copy could win and crash an older CPU. So all shared headers are listed here, and
// the headers in simd/ and kernels/ define nothing but an ISA's own struct and templates on it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <type_traits>
#include <utility>

#include "base/elements.h"
#include "cpu/target.h"

#define REGARD_PRAGMA(text) _Pragma(#text)

#ifdef REGARD_SOFTWARE_ISA
// The tests compile a target over a software model of its intrinsics, for CPUs that lack them.
#include REGARD_SOFTWARE_ISA
#define REGARD_BEGIN_TARGET(features)
#define REGARD_END_TARGET
#else
#ifdef __x86_64__
// GCC 12 warns of the deliberately undefined vectors in its own AVX-512 headers.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#ifdef __clang__
#define REGARD_BEGIN_TARGET(features) \
  REGARD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define REGARD_END_TARGET REGARD_PRAGMA(clang attribute pop)
#else
#define REGARD_BEGIN_TARGET(features) \
  REGARD_PRAGMA(GCC push_options) REGARD_PRAGMA(GCC target(features))
#define REGARD_END_TARGET REGARD_PRAGMA(GCC pop_options)
#endif
#endif

// An array of vectors stays in registers only if every loop over it is unrolled.
#define REGARD_UNROLL REGARD_PRAGMA(GCC unroll 32)
#define REGARD_INLINE [[gnu::always_inline]] inline
