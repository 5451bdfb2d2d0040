// The oracle: attention and its gradients by their definitions.
#pragma once

#include <array>
#include <cstdint>

#include "support/case.h"

namespace regard::test {

/// Every intermediate is held in `precision`. Sums of 16-bit products are in float32, as a matrix
/// product's are. Gradients come too if the call has a `d_out`.
Result reference(const Case& call, DType precision = DType::float64);

std::array<std::uint32_t, 4> philox(std::array<std::uint32_t, 4> counter, std::uint64_t key);

}  // namespace regard::test
