// What flows between layers: one row of float32 for each token.
#pragma once

#include <type_traits>

#include "base/shapes.h"
#include "regard/view.h"

namespace regard::layers {

/// The inputs or outputs of a layer.
constexpr int64_t max_width = int64_t{1} << 24;
/// The rows that one call takes. Its transpose has as many columns.
constexpr int64_t max_rows = int64_t{1} << 30;

template <class Float>
struct BasicMatrix {
  Float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t pitch = 0;

  operator BasicMatrix<const float>() const
    requires(!std::is_const_v<Float>)
  {
    return {data, rows, columns, pitch};
  }

  /// A matrix that was left out is not given.
  bool given() const { return columns > 0; }
  int width() const { return static_cast<int>(columns); }
  int64_t size() const { return rows * columns; }

  /// Null if the matrix is not given.
  Float* row(int64_t index) const { return data + index * pitch; }
  BasicMatrix part(int64_t first, int64_t count) const {
    return {row(first), count, columns, pitch};
  }

  /// As (tokens, heads, head size).
  auto heads(int64_t count) const {
    using Result = std::conditional_t<std::is_const_v<Float>, ConstView, View>;
    return Result(data, {rows, count, columns / count}, {pitch, columns / count, 1});
  }
};
using Matrix = BasicMatrix<float>;
using ConstMatrix = BasicMatrix<const float>;

}  // namespace regard::layers
