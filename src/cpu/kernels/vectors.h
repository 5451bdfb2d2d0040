// What every kernel builds on an ISA's few operations: loads and stores of any floating type at any
// stride, and the shape of a strip.
#pragma once

#include "cpu/prelude.h"

namespace regard::cpu {

template <class Isa>
using Real = typename Isa::Real;
template <class Isa>
using Vec = typename Isa::Vec;
template <class Isa>
using Bits = typename Isa::Bits;

template <class Isa>
constexpr std::ptrdiff_t strip_rows = std::ptrdiff_t{Isa::strip_vectors} * Isa::lanes;

template <class Isa>
REGARD_INLINE Bits<Isa> bits_of(Vec<Isa> vector) {
  return reinterpret_cast<Bits<Isa>>(vector);
}

template <class Isa>
REGARD_INLINE Vec<Isa> from_bits(Bits<Isa> bits) {
  return reinterpret_cast<Vec<Isa>>(bits);
}

template <class Isa>
REGARD_INLINE Vec<Isa> load(const void* address) {
  Vec<Isa> vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Isa>
REGARD_INLINE void store(Vec<Isa> vector, void* address) {
  std::memcpy(address, &vector, sizeof vector);
}

/// These take an integer, because the line may lie past the end of its array.
template <class Isa>
REGARD_INLINE void prefetch_to_l1(std::uintptr_t address) {
  __builtin_prefetch(std::bit_cast<const void*>(address));
}

/// More of these can be under way at once: Zen 4 reads memory half as fast again through them.
template <class Isa>
REGARD_INLINE void prefetch_to_l2(std::uintptr_t address) {
  __builtin_prefetch(std::bit_cast<const void*>(address), 0, 2);
}

/// Whether a loop that streams vectors should prefetch ahead for each. With AVX2, Zen 3 loses up to
/// a third by that.
template <class Isa>
constexpr bool prefetches_each_vector = sizeof(Vec<Isa>) == cache_line;

/// How far ahead it prefetches to L2, in its own steps.
constexpr int steps_ahead = 32;

/// Each lane changes places with the one `Distance` away, which is a power of two.
template <class Isa, int Distance>
REGARD_INLINE Vec<Isa> swap_lanes(Vec<Isa> vector) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
  }(std::make_integer_sequence<int, Isa::lanes>());
}

/// Combines halves with halves, in a fixed order, until every lane holds the result over all.
template <class Isa, int Half = Isa::lanes / 2, class Combine>
REGARD_INLINE Vec<Isa> across_lanes(Vec<Isa> vector, const Combine& combine) {
  if constexpr (Half == 0) {
    return vector;
  } else {
    return across_lanes<Isa, Half / 2>(combine(vector, swap_lanes<Isa, Half>(vector)), combine);
  }
}

template <class Isa>
REGARD_INLINE Real<Isa> sum_lanes(Vec<Isa> vector) {
  return across_lanes<Isa>(vector, [](Vec<Isa> a, Vec<Isa> b) { return a + b; })[0];
}

/// Reads and writes the vector of `Element`s that starts at one column of a row.
template <class Isa, class Element>
class RowAccess {
 public:
  static constexpr std::ptrdiff_t size = sizeof(Element);
  static constexpr bool has_tails = sizeof(Element) <= sizeof(Real<Isa>);

  explicit RowAccess(const RowLayout& format)
      : stride_(format.column_stride),
        width_(format.width),
        whole_(stride_ == size ? width_ - width_ % Isa::lanes : 0) {}

  /// The columns before this one are whole, contiguous vectors.
  int whole() const { return whole_; }
  int width() const { return width_; }

  REGARD_INLINE static Vec<Isa> load_whole(const std::byte* row, std::ptrdiff_t column) {
    const std::byte* address = row + column * size;
    if constexpr (std::is_same_v<Element, Real<Isa>>) {
      return cpu::load<Isa>(address);
    } else if constexpr (size == 2) {
      return Isa::load(Element{}, address);
    } else {
      Vec<Isa> vector{};
      for (int lane = 0; lane < Isa::lanes; ++lane) {
        vector[lane] = convert<Real<Isa>>(read<Element>(address + lane * size));
      }
      return vector;
    }
  }

  REGARD_INLINE static Vec<Isa> load_unscaled(const std::byte* row, std::ptrdiff_t column) {
    return load_whole(row, column);
  }

  REGARD_INLINE static void store_whole(Vec<Isa> vector, std::byte* row, int column) {
    std::byte* address = row + column * size;
    if constexpr (std::is_same_v<Element, Real<Isa>>) {
      cpu::store<Isa>(vector, address);
    } else if constexpr (size == 2) {
      Isa::store(Element{}, vector, address);
    } else {
      for (int lane = 0; lane < Isa::lanes; ++lane) {
        write(address + lane * size, convert<Element>(Real<Isa>{vector[lane]}));
      }
    }
  }

  /// What follows the whole vectors of a contiguous row.
  REGARD_INLINE Vec<Isa> load_tail(const std::byte* tail) const {
    const Vec<Isa> part = Isa::load_part(tail, (width_ - whole_) * size);
    return load_whole(reinterpret_cast<const std::byte*>(&part), 0);
  }

  /// Lanes past the end of the row are 0.
  REGARD_INLINE Vec<Isa> load(const std::byte* row, int column) const {
    return column < whole_ ? load_whole(row, column) : gather(row, column);
  }

  /// Lanes past the end of the row are dropped.
  REGARD_INLINE void store(Vec<Isa> vector, std::byte* row, int column) const {
    if (column < whole_) {
      store_whole(vector, row, column);
    } else {
      scatter(vector, row, column);
    }
  }

 private:
  [[gnu::noinline]] Vec<Isa> gather(const std::byte* row, int column) const {
    if constexpr (has_tails) {
      if (stride_ == size) return load_tail(row + column * size);
    }
    std::byte near[Isa::lanes * size]{};
    for (int lane = 0; lane < std::min(Isa::lanes, width_ - column); ++lane) {
      std::memcpy(near + lane * size, row + (column + lane) * stride_, size);
    }
    return load_whole(near, 0);
  }

  [[gnu::noinline]] void scatter(Vec<Isa> vector, std::byte* row, int column) const {
    std::byte near[std::max(Isa::lanes * sizeof(Element), sizeof vector)]{};
    store_whole(vector, near, 0);
    if (has_tails && stride_ == size) {
      return Isa::store_part(cpu::load<Isa>(near), row + column * size, (width_ - whole_) * size);
    }
    for (int lane = 0; lane < std::min(Isa::lanes, width_ - column); ++lane) {
      std::memcpy(row + (column + lane) * stride_, near + lane * size, size);
    }
  }

  int64_t stride_;
  int width_;
  int whole_;
};

/// Calls `function` with the RowAccess for `format`.
template <class Isa, class Function>
REGARD_INLINE void with_access(const RowLayout& format, const Function& function) {
  switch (format.dtype) {
    case DType::bfloat16:
      return function(RowAccess<Isa, BFloat16>(format));
    case DType::float16:
      return function(RowAccess<Isa, Float16>(format));
    case DType::float64:
      return function(RowAccess<Isa, double>(format));
    case DType::float32:
      return function(RowAccess<Isa, float>(format));
    default:
      refuse_elements(format.dtype);
  }
}

/// Reads rows of int8 codes and their scales. No vector spans two groups.
template <class Isa>
class QuantisedAccess {
 public:
  static constexpr std::ptrdiff_t size = 1;
  static constexpr bool has_tails = false;

  explicit QuantisedAccess(const RowLayout& format)
      : width_(format.width), shift_(format.group_shift) {}

  int whole() const { return width_ - width_ % Isa::lanes; }

  REGARD_INLINE static Vec<Isa> load_unscaled(const std::byte* row, std::ptrdiff_t column) {
    return Isa::load(std::int8_t{}, row + column);
  }

  REGARD_INLINE Vec<Isa> load_whole(const std::byte* row, std::ptrdiff_t column) const {
    return load_unscaled(row, column) * read<float>(row + scale_offset(width_, shift_, column));
  }

  [[gnu::noinline]] Vec<Isa> load(const std::byte* row, int column) const {
    Vec<Isa> vector{};
    for (int lane = 0; lane < std::min(Isa::lanes, width_ - column); ++lane) {
      vector[lane] = dequantise(row, width_, shift_, column + lane);
    }
    return vector;
  }

 private:
  int width_;
  int shift_;
};

/// `with_access` for the types of keys and values.
template <class Isa, class Function>
REGARD_INLINE void with_key_access(const RowLayout& format, const Function& function) {
  if constexpr (std::is_same_v<Real<Isa>, float>) {
    if (format.dtype == DType::bfloat16) return function(RowAccess<Isa, BFloat16>(format));
    if (format.dtype == DType::float16) return function(RowAccess<Isa, Float16>(format));
    if (format.dtype == DType::int8) return function(QuantisedAccess<Isa>(format));
  }
  if (format.dtype != detail::dtype_of(static_cast<Real<Isa>*>(nullptr)))
    refuse_elements(format.dtype);
  function(RowAccess<Isa, Real<Isa>>(format));
}

/// Calls `function.operator()<count>()`, for a `count` from 1 to `Most` known only at run time.
template <int Most, class Function>
REGARD_INLINE void with_constant(int count, const Function& function) {
  if constexpr (Most > 0) {
    if (count == Most) {
      function.template operator()<Most>();
    } else {
      with_constant<Most - 1>(count, function);
    }
  }
}

}  // namespace regard::cpu
