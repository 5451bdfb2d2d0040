// Number formats: how the elements of a product's operand are stored, or packed.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/elements.h"
#include "base/shapes.h"

namespace regard {

/// Elements lie in units of `unit_elements`, which take `unit_bytes` together. There is one object
/// for each format, so they compare by address.
struct Format {
  std::string_view name;
  int unit_elements;
  int unit_bytes;

  /// Of whole units.
  constexpr int64_t bytes(int64_t elements) const {
    return (unit_elements == 1 ? elements : ceil_div(elements, unit_elements)) * unit_bytes;
  }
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

template <class Real>
constexpr const Format& real_format = format_of(detail::dtype_of(static_cast<Real*>(nullptr)));

}  // namespace regard
