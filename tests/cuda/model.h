// The host's form of cuda/kernels/ptx.h. machine.h says what it checks.
#pragma once

#include <bit>
#include <cmath>
#include <source_location>

#include "base/elements.h"
#include "cuda/kernels/fragment.h"

#define REGARD_DEVICE inline
#define REGARD_UNROLLED
#define REGARD_ROLLED

namespace regard::cuda {

int thread_index();
int block_index();
int block_count();
inline int here(int value) {
  return value;
}
void fail(const char* message);

void barrier(std::source_location site = std::source_location::current());
bool barrier_any(bool value);
uint32_t ballot(bool value);
uint64_t shuffle_xor(uint64_t value, int distance);
inline uint32_t shuffle_xor(uint32_t value, int distance) {
  return static_cast<uint32_t>(shuffle_xor(uint64_t{value}, distance));
}
inline float shuffle_xor(float value, int distance) {
  return std::bit_cast<float>(shuffle_xor(std::bit_cast<uint32_t>(value), distance));
}

void access_shared(Shared at, void* value, int bytes, bool writes,
                   const std::source_location& site);
template <class T>
T load_shared(Shared at, std::source_location site = std::source_location::current()) {
  T value;
  access_shared(at, &value, sizeof value, false, site);
  return value;
}
template <class T>
void store_shared(Shared at, T value, std::source_location site = std::source_location::current()) {
  access_shared(at, &value, sizeof value, true, site);
}

void copy_async(Shared to, const void* from, bool reads,
                std::source_location site = std::source_location::current());
void wait_for_copies(std::source_location site = std::source_location::current());

Fragment load_matrices(Shared row, bool transposed);
template <bool Transposed>
Fragment load_matrices(Shared row) {
  return load_matrices(row, Transposed);
}

void multiply_add(DType type, Sums& c, const Fragment& a, uint32_t b0, uint32_t b1);
template <DType Type>
void multiply_add(Sums& c, const Fragment& a, uint32_t b0, uint32_t b1) {
  multiply_add(Type, c, a, b0, b1);
}

template <DType Type>
uint32_t pack(float low, float high) {
  const auto bits = [](float value) -> uint32_t {
    return Type == DType::bfloat16 ? round_to_bfloat16(value).bits : round_to_float16(value).bits;
  };
  return bits(low) | bits(high) << 16;
}

template <DType Type>
float unpack(uint32_t word) {
  const auto bits = static_cast<std::uint16_t>(word);
  return Type == DType::bfloat16 ? widen(BFloat16{bits}) : widen(Float16{bits});
}

inline float power_of_two(float x) {
  return x < -126 ? 0 : std::exp2(x);
}

inline int lowest_bit(uint32_t word) {
  return std::countr_zero(word);
}

}  // namespace regard::cuda
