// Arithmetic on shapes and sizes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "regard/view.h"

namespace regard {

using std::int64_t;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

inline int64_t element_count(const Dims& shape) {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

/// `dims` without its last `count` axes, or nothing if it has fewer.
inline Dims drop_last(const Dims& dims, int count) {
  return Dims(std::span(dims.begin(), std::max(dims.size() - count, 0)));
}

inline Dims concat(const Dims& first, const Dims& second) {
  int64_t values[2 * Dims::max_rank];
  int64_t* end = std::ranges::copy(second, std::ranges::copy(first, values).out).out;
  return Dims(std::span(values, end));
}

/// Where element number `index` of a row-major walk over `shape` lies. Extra strides are ignored.
inline int64_t offset_of(int64_t index, const Dims& shape, const Dims& strides) {
  int64_t offset = 0;
  for (int axis = shape.size() - 1; axis > 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return shape.size() == 0 ? 0 : offset + index * strides[0];
}

}  // namespace regard
