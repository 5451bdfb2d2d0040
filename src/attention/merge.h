#pragma once

#include <span>

#include "regard/executor.h"
#include "regard/view.h"

namespace regard {

struct MergeGradients {
  ConstView d_out;
  ConstView d_lse;
  std::span<const View> d_outputs;
  std::span<const View> d_lses;
};

/// The gradients of `merge`. The maximum of a merged state counts as a constant.
void merge_backward(std::span<const ConstView> outputs, std::span<const ConstView> lses,
                    const MergeGradients& gradients, Executor& executor);

}  // namespace regard
