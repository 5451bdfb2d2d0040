// Non-owning, strided views of the caller's memory.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>
#include <utility>

#include "regard/export.h"

namespace regard {

/// int8 is only for what a `KVCache` stores.
enum class DType : std::uint8_t {
  float32,
  bfloat16,
  float16,
  float64,
  boolean,
  int32,
  int64,
  int8
};

/// The `device` of a view of ordinary memory.
constexpr int host_device = -1;

/// A shape or a list of strides: up to `max_rank` integers.
class REGARD_API Dims {
 public:
  static constexpr int max_rank = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values)
      : Dims(std::span(values.begin(), values.end())) {}
  /// Throws std::invalid_argument for more than `max_rank` values.
  explicit Dims(std::span<const std::int64_t> values);

  int size() const { return size_; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }

  /// A negative axis counts from the end. Throws std::invalid_argument for one out of range.
  std::int64_t operator[](int axis) const { return values_[index(axis)]; }
  std::int64_t& operator[](int axis) { return values_[index(axis)]; }

  bool operator==(const Dims&) const = default;

 private:
  int index(int axis) const {
    if (axis < -size_ || axis >= size_) refuse_axis(axis);
    return axis < 0 ? axis + size_ : axis;
  }
  [[noreturn]] void refuse_axis(int axis) const;

  std::array<std::int64_t, max_rank> values_{};
  int size_ = 0;
};

namespace detail {

constexpr DType dtype_of(const float* /*data*/) {
  return DType::float32;
}
constexpr DType dtype_of(const double* /*data*/) {
  return DType::float64;
}
constexpr DType dtype_of(const bool* /*data*/) {
  return DType::boolean;
}
constexpr DType dtype_of(const std::int32_t* /*data*/) {
  return DType::int32;
}
constexpr DType dtype_of(const std::int64_t* /*data*/) {
  return DType::int64;
}

template <class T, class Void>
concept ElementOf = std::convertible_to<T*, Void*> && requires(T* data) { dtype_of(data); };

REGARD_API Dims row_major_strides(const Dims& shape);

/// Use it through `View` and `ConstView`.
template <class Void>
class BasicView {
 public:
  /// Strides count elements and may be zero or negative. `data` needs no alignment.
  BasicView(Void* data, DType dtype, const Dims& shape, const Dims& strides)
      : data_(data), dtype_(dtype), shape_(shape), strides_(strides) {}

  /// Contiguous and row-major.
  BasicView(Void* data, DType dtype, const Dims& shape)
      : BasicView(data, dtype, shape, row_major_strides(shape)) {}

  template <ElementOf<Void> T>
  BasicView(T* data, const Dims& shape, const Dims& strides)
      : BasicView(data, dtype_of(data), shape, strides) {}

  template <ElementOf<Void> T>
  BasicView(T* data, const Dims& shape) : BasicView(data, dtype_of(data), shape) {}

  /// A `View` converts to a `ConstView`.
  template <std::same_as<void> Mutable>
    requires std::is_const_v<Void>
  BasicView(const BasicView<Mutable>& view)
      : BasicView(view.data(), view.dtype(), view.shape(), view.strides()) {
    device_ = view.device();
  }

  Void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  int rank() const { return shape_.size(); }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  int device() const { return device_; }

  /// Says that the memory is that of a CUDA device. See regard/cuda.h.
  BasicView on(int device) const {
    BasicView view = *this;
    view.device_ = device;
    return view;
  }

  /// The same memory with two axes swapped, as from (B, L, H, D) to (B, H, L, D).
  BasicView transposed(int first, int second) const {
    BasicView view = *this;
    std::swap(view.shape_[first], view.shape_[second]);
    std::swap(view.strides_[first], view.strides_[second]);
    return view;
  }

 private:
  Void* data_;
  DType dtype_;
  int device_ = host_device;
  Dims shape_;
  Dims strides_;
};

}  // namespace detail

using View = detail::BasicView<void>;
using ConstView = detail::BasicView<const void>;

}  // namespace regard
