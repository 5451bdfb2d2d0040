#pragma once

#include "attention/problem.h"
#include "regard/executor.h"

namespace regard {

/// Fills a problem's outputs.
void forward(const Problem& problem, Executor& executor);

}  // namespace regard
