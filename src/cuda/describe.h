// From a Problem to a Job, with the checks of what the kernels cover.
#pragma once

#include "attention/differentials.h"
#include "base/errors.h"
#include "cuda/job.h"

namespace regard::cuda {

/// Without its scratch memory. `differentials` is null for the forward pass.
Job describe(const Checker& check, const Problem& problem, const Differentials* differentials);

}  // namespace regard::cuda
