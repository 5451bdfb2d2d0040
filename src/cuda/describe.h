// From a Problem to a Job, with the checks of what the kernels cover.
#pragma once

#include "attention/differentials.h"
#include "base/errors.h"
#include "cuda/job.h"
#include "regard/positions.h"

namespace regard::cuda {

/// Without its scratch memory. `differentials` is null for the forward pass.
Job describe(const Checker& check, const Problem& problem, const Differentials* differentials);

Job describe_merge(const Checker& check, std::span<const ConstView> outputs,
                   std::span<const ConstView> lses, const View& out, const View& lse);
Job describe_rope(const Checker& check, const ConstView& x, const ConstView& positions,
                  const View& out, const RopeOptions& options, int dims);

}  // namespace regard::cuda
