// An array that owns exactly the memory that it spans, so that AddressSanitizer sees any overrun.
// With REGARD_TEST_GUARDS set it lies against a page that faults, which also catches masked vector
// loads.
#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <memory>
#include <random>
#include <vector>

#include "base/shapes.h"
#include "regard/view.h"

namespace regard::test {

using Values = std::vector<double>;

constexpr double nan = std::numeric_limits<double>::quiet_NaN();
constexpr double inf = std::numeric_limits<double>::infinity();

/// The same numbers from a seed with any standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  /// Both ends included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  double uniform() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }
  bool chance(double probability) { return uniform() < probability; }
  /// Bell-shaped, with mean 0 and variance 1.
  double normal();

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

/// Copies share their memory.
class Tensor {
 public:
  /// Gives memory whose bits are all set, which is NaN.
  static std::shared_ptr<std::byte[]> (*allocate)(int64_t bytes);

  /// Contiguous, and all `fill`.
  Tensor(DType dtype, const Dims& shape, double fill = 0);
  Tensor(DType dtype, const Dims& shape, const Values& values);
  Tensor(DType dtype, const Dims& shape, const std::function<double()>& next);

  /// The same values with their axes reordered, padded, spread or reversed, and maybe unaligned.
  Tensor scrambled(Random& random) const;
  /// A view with strides of 0 along the axes of size 1 that `wide` widens.
  Tensor expanded(const Dims& wide) const;
  /// A view of `count` entries along one axis.
  Tensor narrowed(int axis, int64_t first, int64_t count) const;
  Tensor transposed(int first, int second) const;

  const View& view() const { return view_; }
  operator const View&() const { return view_; }
  operator ConstView() const { return view_; }
  DType dtype() const { return view_.dtype(); }
  const Dims& shape() const { return view_.shape(); }

  /// Indices align with the last axes, and broadcast.
  double at(const Dims& index) const { return get(address(index)); }
  void set(const Dims& index, double value) const { put(address(index), value); }
  /// Where that element is among `values()`.
  int64_t flat_index(const Dims& index) const {
    return offset(index, detail::row_major_strides(shape()));
  }
  /// In row-major order.
  Values values() const;
  void assign(const Values& values) const;

 private:
  int64_t offset(const Dims& index, const Dims& strides) const;
  std::byte* address(const Dims& index) const;
  double get(const std::byte* address) const;
  void put(std::byte* address, double value) const;

  std::shared_ptr<std::byte[]> memory_;
  View view_;
};

/// `value` as the floating `dtype` holds it.
double rounded(double value, DType dtype);

/// Equal element for element, in the sign of zero too, with NaN equal to NaN.
bool identical(const Values& first, const Values& second);

}  // namespace regard::test
