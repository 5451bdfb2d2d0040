// Number formats: how the elements of a product's operand are stored, or packed.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/elements.h"
#include "base/shapes.h"

namespace regard {

/// Integer products work through a row in segments of this many elements. The last may be shorter.
constexpr int segment_elements = 256;

/// Elements lie in units of `unit_elements`, which take `unit_bytes` together. There is one object
/// for each format, so they compare by address.
struct Format {
  std::string_view name;
  int unit_elements;
  int unit_bytes;
  /// What stands before each segment of a row.
  int segment_bytes = 0;

  /// Of a row, in whole units.
  constexpr int64_t bytes(int64_t elements) const {
    if (unit_elements == 1) return elements * unit_bytes;
    return ceil_div(elements, unit_elements) * unit_bytes +
           ceil_div(elements, segment_elements) * segment_bytes;
  }
  /// Whether it is one of the formats of weights that are multiplied as integers.
  constexpr bool is_quantised() const { return unit_elements > 2; }
  constexpr bool operator==(const Format& other) const { return this == &other; }
};

namespace formats {

inline constexpr Format float32{"float32", 1, 4};
inline constexpr Format bfloat16{"bfloat16", 1, 2};
inline constexpr Format float16{"float16", 1, 2};
inline constexpr Format float64{"float64", 1, 8};
/// A cache's rows. Their scales follow the codes: see base/quantised.h.
inline constexpr Format int8{"int8", 1, 1};
/// Two neighbouring terms of a sum in one 32-bit lane, as a dot instruction takes them.
inline constexpr Format bfloat16_pairs{"bfloat16 pairs", 2, 4};
/// Likewise four terms of 8 bits. See cpu/int8_attention/operands.h.
inline constexpr Format int8_quads{"int8 quads", 4, 4};

/// Weights that Regard quantises itself. See cpu/integers/rotated_weights.h.
inline constexpr Format rotated_int8{"int8", 64, 64, 4};
/// The same weights, for an output layer.
inline constexpr Format output_int8{"int8", 64, 64, 4};
inline constexpr Format rotated_int4{"int4", 64, 36, 4};

/// The quantised types of GGUF files. See cpu/integers/gguf_weights.h.
inline constexpr Format q8_0{"Q8_0", 32, 34};
inline constexpr Format q4_0{"Q4_0", 32, 18};
inline constexpr Format q4_1{"Q4_1", 32, 20};
inline constexpr Format q5_0{"Q5_0", 32, 22};
inline constexpr Format q5_1{"Q5_1", 32, 24};
inline constexpr Format iq4_nl{"IQ4_NL", 32, 18};
inline constexpr Format q4_k{"Q4_K", 256, 144};
inline constexpr Format q5_k{"Q5_K", 256, 176};
inline constexpr Format q6_k{"Q6_K", 256, 210};

}  // namespace formats

/// Of an array of the caller's.
constexpr const Format& format_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return formats::float32;
    case DType::bfloat16:
      return formats::bfloat16;
    case DType::float16:
      return formats::float16;
    case DType::float64:
      return formats::float64;
    case DType::int8:
      return formats::int8;
    case DType::boolean:
    case DType::int32:
    case DType::int64:
      break;
  }
  refuse_elements(dtype);
}

/// Of a format that weights can have. It throws for a quantised one.
constexpr DType dtype_of(const Format& format) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    if (format == format_of(dtype)) return dtype;
  }
  refuse_elements(DType::int8);
}

template <class Real>
constexpr const Format& real_format = format_of(detail::dtype_of(static_cast<Real*>(nullptr)));

}  // namespace regard
