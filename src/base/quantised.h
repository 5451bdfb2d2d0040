// Rows of int8: `width` codes, followed by one float32 scale for each group of channels. An element
// is its code times its group's scale.
#pragma once

#include <cstddef>
#include <span>

#include "base/elements.h"
#include "base/shapes.h"

namespace regard {

/// A group has 2^shift channels. Trained keys have a few channels that are tens of times larger
/// than the rest, and such a channel coarsens only its own group. Values have none to speak of, so
/// a whole row is one group.
constexpr int key_group_shift = 4;
constexpr int value_group_shift = 12;

/// Where in its row the scale of `column` lies.
constexpr int64_t scale_offset(int width, int shift, int64_t column) {
  return width + (column >> shift) * int{sizeof(float)};
}

constexpr int64_t quantised_bytes(int width, int shift) {
  return scale_offset(width, shift, width - 1) + int{sizeof(float)};
}

inline float dequantise(const std::byte* row, int width, int shift, int column) {
  return static_cast<float>(read<std::int8_t>(row + column)) *
         read<float>(row + scale_offset(width, shift, column));
}

/// The same bytes on every CPU. A group with NaN or Inf becomes all NaN.
void quantise(std::span<const float> values, int shift, std::byte* row);

}  // namespace regard
