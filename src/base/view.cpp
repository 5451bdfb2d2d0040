#include "regard/view.h"

#include <algorithm>

#include "base/errors.h"

namespace regard {

Dims::Dims(std::span<const std::int64_t> values) : size_(static_cast<int>(values.size())) {
  if (values.size() > max_rank) {
    Checker("Dims").refuse("the shape has ", values.size(), " axes, expected at most ", max_rank);
  }
  std::ranges::copy(values, values_.begin());
}

void Dims::refuse_axis(int axis) const {
  Checker("Dims").refuse("axis is ", axis, ", expected one of the ", size_, " axes of ", *this);
}

Dims detail::row_major_strides(const Dims& shape) {
  Dims strides = shape;
  // Unsigned, so that an absurd shape wraps; validation refuses it later.
  std::uint64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(shape[axis]);
  }
  return strides;
}

}  // namespace regard
