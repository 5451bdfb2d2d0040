// A device that takes whole problems, behind an Executor.
#pragma once

#include "attention/differentials.h"
#include "base/errors.h"
#include "regard/executor.h"
#include "regard/positions.h"

namespace regard {

/// The problem's arrays are in its memory, so the values of their integers are not checked yet. It
/// refuses what it does not cover before it starts anything.
class detail::Accelerator {
 public:
  virtual ~Accelerator() = default;
  virtual int device() const = 0;
  virtual void forward(const Checker& check, const Problem& problem) = 0;
  virtual void backward(const Checker& check, const Problem& problem,
                        const Differentials& differentials) = 0;
  /// These have been checked as on the host, and `dims` channels rotate.
  virtual void merge(const Checker& check, std::span<const ConstView> outputs,
                     std::span<const ConstView> lses, const View& out, const View& lse) = 0;
  virtual void rope(const Checker& check, const ConstView& x, const ConstView& positions,
                    const View& out, const RopeOptions& options, int dims) = 0;
};

/// For a function that can run on an accelerator: it expects views where the executor works.
inline Checker checker_for(Checker::Name function, Executor* executor) {
  const detail::Accelerator* accelerator = executor == nullptr ? nullptr : executor->accelerator();
  return Checker(function, accelerator == nullptr ? host_device : accelerator->device());
}

}  // namespace regard
