#pragma once

#include <span>

#include "regard/executor.h"
#include "regard/export.h"
#include "regard/view.h"

namespace regard {

struct MergeOptions {
  /// Null stands for `default_executor()`.
  Executor* executor = nullptr;
};

/// Combines the results of attention over disjoint sets of keys into the result over them all.
///
/// `outputs` and `out` are (..., Dv). `lses` and `lse` are either all log-sum-exps, shaped (...),
/// or all softmax states, shaped (..., 2). A part whose log-sum-exp is infinite counts as empty.
/// `out` and `lse` may be the very views of one of the parts, to merge in place.
REGARD_API void merge(std::span<const ConstView> outputs, std::span<const ConstView> lses,
                      const View& out, const View& lse, const MergeOptions& options = {});

}  // namespace regard
