// The only instructions that the kernels use beyond plain C++. tests/cuda/model.h has the same
// names, and runs the kernels on the host.
#pragma once

#ifdef REGARD_CUDA_MODEL
#include REGARD_CUDA_MODEL
#else

#include <cassert>

#include "cuda/kernels/fragment.h"

#define REGARD_DEVICE __device__ __forceinline__
#define REGARD_UNROLLED _Pragma("unroll")
#define REGARD_ROLLED _Pragma("unroll 1")

namespace regard::cuda {

extern __shared__ __align__(128) unsigned char shared_memory[];

REGARD_DEVICE int thread_index() {
  return static_cast<int>(threadIdx.x);
}
REGARD_DEVICE int block_index() {
  return static_cast<int>(blockIdx.x);
}
REGARD_DEVICE int block_count() {
  return static_cast<int>(gridDim.x);
}

/// The same number, but what follows from it is computed where it is used. The compiler would
/// otherwise keep it in registers throughout the main loop.
REGARD_DEVICE int here(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// Stops the kernel. The stream's next synchronisation reports an error.
REGARD_DEVICE void fail(const char* message) {
  __assert_fail(message, "regard", 0, "attention");
}

REGARD_DEVICE void barrier() {
  __syncthreads();
}
/// A barrier that also says whether any thread of the block gave true.
REGARD_DEVICE bool barrier_any(bool value) {
  return __syncthreads_or(value) != 0;
}
REGARD_DEVICE uint32_t ballot(bool value) {
  return __ballot_sync(~0U, value);
}
template <class T>
REGARD_DEVICE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(~0U, value, distance);
}

template <class T>
REGARD_DEVICE T load_shared(Shared at) {
  return *reinterpret_cast<const T*>(shared_memory + at);
}
template <class T>
REGARD_DEVICE void store_shared(Shared at, T value) {
  *reinterpret_cast<T*>(shared_memory + at) = value;
}
REGARD_DEVICE uint32_t shared_address(Shared at) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) + at;
}

/// Starts to copy 16 aligned bytes, or to write zeros without reading.
REGARD_DEVICE void copy_async(Shared to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(reads ? 16 : 0)
               : "memory");
}
/// For this thread's copies. Other threads see them after the next barrier.
REGARD_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Loads four matrices of 8 × 8, one for each word. Lane 8m + r gives the address of row r of
/// matrix m.
template <bool Transposed>
REGARD_DEVICE Fragment load_matrices(Shared row) {
  Fragment to;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.words[0]), "=r"(to.words[1]), "=r"(to.words[2]), "=r"(to.words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.words[0]), "=r"(to.words[1]), "=r"(to.words[2]), "=r"(to.words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return to;
}

/// c (16 × 8) += a (16 × 16) · b (16 × 8)
template <DType Type>
REGARD_DEVICE void multiply_add(Sums& c, const Fragment& a, uint32_t b0, uint32_t b1) {
  if constexpr (Type == DType::bfloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1));
  }
}

/// Rounds both to nearest even.
template <DType Type>
REGARD_DEVICE uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (Type == DType::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

/// The low half of a word.
template <DType Type>
REGARD_DEVICE float unpack(uint32_t word) {
  if constexpr (Type == DType::bfloat16) return __uint_as_float(word << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(word)));
  return value;
}

/// To about 2 ulp. A subnormal result is 0.
REGARD_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Of a word that is not 0.
REGARD_DEVICE int lowest_bit(uint32_t word) {
  return __ffs(static_cast<int>(word)) - 1;
}

}  // namespace regard::cuda

#endif
