// Forward-mode derivatives of attention.
#pragma once

#include "attention/problem.h"

namespace regard {

/// `direction` has the tangents of the inputs, and its `out` and `lse` receive those of the
/// results. `out` and `state` are the forward pass's.
void tangent(const Problem& problem, const Problem& direction, const Input& out, const Input& state,
             Executor& executor);

}  // namespace regard
