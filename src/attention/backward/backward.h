#pragma once

#include "attention/differentials.h"
#include "attention/problem.h"
#include "regard/executor.h"

namespace regard {

/// Fills the gradients that `differentials` asks for.
void backward(const Problem& problem, const Differentials& differentials, Executor& executor);

}  // namespace regard
