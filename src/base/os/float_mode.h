#pragma once

#include <cstdint>

namespace regard {

/// While this lives, the thread rounds to nearest, traps nothing and treats subnormals as zero:
/// they would otherwise cost up to a hundred cycles each. The caller's mode is then restored.
class KernelFloatMode {
 public:
  KernelFloatMode();
  ~KernelFloatMode();
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace regard
