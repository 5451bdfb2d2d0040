// Element types, and reading or writing one element of memory that may be unaligned.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>
#include <type_traits>

#include "regard/view.h"

namespace regard {

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

template <class Real>
constexpr Real infinity = std::numeric_limits<Real>::infinity();

struct DTypeInfo {
  std::string_view name;
  int size;
};

constexpr DTypeInfo dtype_table[] = {{"float32", 4}, {"bfloat16", 2}, {"float16", 2},
                                     {"float64", 8}, {"bool", 1},     {"int32", 4},
                                     {"int64", 8},   {"int8", 1}};

constexpr bool is_known(DType dtype) {
  return static_cast<std::size_t>(dtype) < std::size(dtype_table);
}

constexpr std::string_view name_of(DType dtype) {
  return is_known(dtype) ? dtype_table[static_cast<int>(dtype)].name : "unknown";
}

constexpr std::int64_t size_of(DType dtype) {
  return dtype_table[static_cast<int>(dtype)].size;
}

constexpr bool is_floating(DType dtype) {
  return dtype <= DType::float64;
}

/// The type of sums, softmax states and log-sum-exps for inputs of type `dtype`.
constexpr DType sum_type(DType dtype) {
  return dtype == DType::float64 ? DType::float64 : DType::float32;
}

inline float widen(BFloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16);
}

inline float widen(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16;
  const std::uint32_t magnitude = value.bits & 0x7fffU;
  std::uint32_t bits = (magnitude << 13) + ((127 - 15) << 23);
  if (magnitude >= 0x7c00) bits |= 0x7f800000;  // Inf and NaN
  if (magnitude < 0x0400) {
    bits = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  }
  return std::bit_cast<float>(sign | bits);
}

inline BFloat16 round_to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) return {0x7fc0};
  return {static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16)};
}

inline Float16 round_to_float16(float value) {
  const float magnitude = std::fabs(value);
  std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude);
  if (std::isnan(value)) {
    bits = 0x7e00;
  } else if (magnitude >= 65520.0F) {
    bits = 0x7c00;
  } else if (magnitude < 0x1p-14F) {
    // Floats just above 0.5 lie 2^-24 apart, as float16's subnormals do, so the sum does the
    // rounding.
    bits = std::bit_cast<std::uint32_t>(magnitude + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
  } else {
    bits = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  }
  return {static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0))};
}

/// Converts between the four floating types, rounding to nearest even. A finite float64 stays
/// finite as a float32, because -inf in a bias means something that a huge number does not.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From> ||
                (std::is_same_v<To, double> && std::is_same_v<From, float>)) {
    return value;
  } else if constexpr (!std::is_floating_point_v<From>) {
    return convert<To>(widen(value));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return round_to_bfloat16(convert<float>(value));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return round_to_float16(convert<float>(value));
  } else {
    constexpr double largest = std::numeric_limits<float>::max();
    return static_cast<float>(std::isinf(value) ? value : std::clamp(value, -largest, largest));
  }
}

template <class T>
T read(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

/// For a type that reaches code with no case for it. Checks of arguments come first, so this is
/// only what keeps a new type from being read as another.
[[noreturn]] void refuse_elements(DType dtype);

/// Calls `function` with a zero of the C++ type that the floating `dtype` names.
template <class Function>
auto with_floating_type(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::bfloat16:
      return function(BFloat16{});
    case DType::float16:
      return function(Float16{});
    case DType::float64:
      return function(double{});
    case DType::float32:
      return function(float{});
    default:
      refuse_elements(dtype);
  }
}

template <class Real>
Real read_real(const std::byte* address, DType dtype) {
  return with_floating_type(dtype, [&]<class T>(T) { return convert<Real>(read<T>(address)); });
}

template <class Real>
void write_real(std::byte* address, DType dtype, Real value) {
  with_floating_type(dtype, [&]<class T>(T) { write(address, convert<T>(value)); });
}

inline std::int64_t read_integer(const std::byte* address, DType dtype) {
  return dtype == DType::int32 ? read<std::int32_t>(address) : read<std::int64_t>(address);
}

}  // namespace regard
