// Single elements of arrays of any type, and a thread's place in its warp.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "cuda/kernels/ptx.h"

namespace regard::cuda {

constexpr float infinite = std::numeric_limits<float>::infinity();
constexpr float log2_e = 1.44269504F;

/// By value, because device code cannot refer to a host constant.
template <class T>
REGARD_DEVICE T least(T a, T b) {
  return b < a ? b : a;
}
template <class T>
REGARD_DEVICE T most(T a, T b) {
  return a < b ? b : a;
}

REGARD_DEVICE int lane_index() {
  return thread_index() & 31;
}
REGARD_DEVICE int warp_index() {
  return thread_index() >> 5;
}
/// The row of a thread's first two sums, and the column of its first.
REGARD_DEVICE int lane_row() {
  return lane_index() >> 2;
}
REGARD_DEVICE int lane_column() {
  return (thread_index() & 3) * 2;
}

/// Over the four lanes that share a row.
REGARD_DEVICE float row_sum(float value) {
  value += shuffle_xor(value, 1);
  return value + shuffle_xor(value, 2);
}
REGARD_DEVICE float row_max(float value) {
  value = fmaxf(value, shuffle_xor(value, 1));
  return fmaxf(value, shuffle_xor(value, 2));
}

/// Calls `visit(n, element)` for each of a thread's sums in 16 × 8N.
template <int N, class Visit>
REGARD_DEVICE void each_sum(const Visit& visit) {
  REGARD_UNROLLED
  for (int n = 0; n < N; ++n) {
    REGARD_UNROLLED
    for (int element = 0; element < 4; ++element) visit(n, element);
  }
}

REGARD_DEVICE int64_t integer_at(const Array& array, int64_t sequence, int64_t head = 0,
                                 int64_t row = 0) {
  return array.dtype == DType::int32 ? *array.at<std::int32_t>(sequence, head, row)
                                     : *array.at<int64_t>(sequence, head, row);
}

REGARD_DEVICE float half_at(const std::byte* address, DType dtype) {
  const uint32_t bits = *reinterpret_cast<const std::uint16_t*>(address);
  return dtype == DType::bfloat16 ? unpack<DType::bfloat16>(bits) : unpack<DType::float16>(bits);
}

/// Of any floating type but float64.
REGARD_DEVICE float real_at(const Array& array, int sequence, int head, int row = 0,
                            int column = 0) {
  const std::byte* address = array.at(sequence, head, row, column);
  return array.dtype == DType::float32 ? *reinterpret_cast<const float*>(address)
                                       : half_at(address, array.dtype);
}

}  // namespace regard::cuda
