// The oracle, and the error bound that results are held to.
#pragma once

#include "support/case.h"

namespace regard::test {

/// Attention by its definition, with every intermediate held in `precision`. Sums of 16-bit
/// products are in float32, as a matrix product's are.
Result reference(const Case& call, DType precision = DType::float64);

/// The error against `exact` is at most twice that of `plain`, plus 4 ulp of the largest result.
/// For float64 it is under 1e-12.
testing::AssertionResult within_bound(const Values& actual, const Values& exact,
                                      const Values& plain, DType dtype);

/// The output and the log-sum-exp are both within the bound.
testing::AssertionResult matches_reference(const Case& call, const Result& actual);

}  // namespace regard::test
