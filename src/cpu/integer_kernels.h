// The linear layers' product in integers, and the data that it takes.
//
// Quantised weights lie in panels of 16 outputs too. Each field of a format's unit, a 32-bit word
// or a 16-bit scale, is followed by the same field of the other 15 outputs. So a vector holds four
// neighbouring inputs in each lane, as the dot instructions take them, and no byte is added.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/format.h"
#include "cpu/layer_kernels.h"

namespace regard::cpu {

/// The inputs that the kernels take in one turn of their loop.
constexpr int block_elements = 32;
constexpr int segment_blocks = segment_elements / block_elements;

/// One token's segment of activations, in codes from -127 to 127. The kernel decides how many
/// codes share a scale, and what the terms are.
struct alignas(32) QuantisedSegment {
  std::int8_t codes[segment_elements];
  float scales[segment_blocks];
  std::uint32_t terms[4 * segment_blocks];
};

/// One segment of four panels.
struct WeightSegment {
  const std::byte* data;
  int64_t panel_stride;
  int blocks;
};

/// c = totals + addend, for the rows and columns that are not padding.
struct Destination {
  float* c = nullptr;
  int64_t c_pitch = 0;
  /// It may be null, or `c`.
  const float* addend = nullptr;
  int64_t addend_pitch = 0;
  int rows = 0;
  int columns = 0;
};

/// totals += A·B, for one segment of the inputs and `widest_columns` outputs.
struct IntegerProduct {
  const QuantisedSegment* a;  // [row]
  WeightSegment b;
  float* totals;  // [row][widest_columns]
  /// A multiple of the kernel's `row_step`.
  int rows;
  /// With the first segment: what each row's totals start from.
  const float* start = nullptr;
  /// With the last one, if they are to be stored.
  Destination destination{};
  /// The stored weights that come next, which are prefetched meanwhile.
  const std::byte* next = nullptr;
  int64_t next_panel_stride = 0;
  int next_bytes = 0;  // In each panel.
};

/// The bytes that a widened segment takes in each panel, at most.
constexpr int widened_panel_bytes = (segment_elements + 8 * segment_blocks + 4) * panel_columns;

struct IntegerKernel {
  /// Quantises `width` floats, at most a segment's. Kernels with the same function can share rows.
  void (*quantise)(const float* x, int width, QuantisedSegment& to);
  /// Unpacks weights for `multiply`. It is null if that reads them as they lie.
  void (*widen)(const WeightSegment& from, std::byte* to);
  void (*multiply)(const IntegerProduct& product);
  int row_step;
};

/// For one format of weights. Its two kernels give the same bits.
struct IntegerProducts {
  IntegerKernel few;
  IntegerKernel many;
  /// The most rows that count as few.
  int few_rows;
  /// Writes the weights of one of a panel's outputs, for one segment, in whole units.
  void (*read_output)(const std::byte* segment, int output, int blocks, float* to);
  /// Quantises one segment of a panel of float32, which it overwrites. Null for a file's formats.
  void (*quantise_weights)(float* panel, int blocks, std::byte* segment);
};

}  // namespace regard::cpu
