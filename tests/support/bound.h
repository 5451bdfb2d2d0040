// The error bound that results are held to.
#pragma once

#include "support/case.h"

namespace regard::test {

/// For each result, the largest error against float64 is at most twice that of the plain formula in
/// the input's type, plus 4 ulp of the largest value. For float64 it is under 1e-12.
/// `stretch` multiplies the bound of the gradients of a float32 call, and no other.
testing::AssertionResult matches_reference(const Case& call, const Result& actual,
                                           double stretch = 1);

}  // namespace regard::test
