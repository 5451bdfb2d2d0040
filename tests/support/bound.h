// The error bound that results are held to.
#pragma once

#include "support/case.h"

namespace regard::test {

/// For each result, the largest error against float64 is at most twice that of the plain formula in
/// the input's type, plus 4 ulp of the largest value. For float64 it is under 1e-12.
testing::AssertionResult matches_reference(const Case& call, const Result& actual);

/// The same bound, over several calls that differ only in their numbers.
testing::AssertionResult matches_reference(std::span<const Case> calls,
                                           std::span<const Result> results);

}  // namespace regard::test
