// Work that runs at the hardware's limits on every worker. The benchmark times it.
#pragma once

#include <span>

#include "base/shapes.h"
#include "regard/executor.h"
#include "regard/view.h"

namespace regard::cpu {

/// Runs, on registers alone, the instruction that multiplies inputs of type `dtype`. Returns the
/// number of operations.
double exercise(DType dtype, int64_t rounds, Executor& executor);

/// Reads `values`, less at most 1 KB for each worker. Returns the number of bytes read.
int64_t read_through(std::span<const float> values, Executor& executor);

}  // namespace regard::cpu
