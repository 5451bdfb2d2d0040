// What the kernels and both forms of ptx.h have in common.
#pragma once

#include "cuda/job.h"

namespace regard::cuda {

/// An offset in bytes into a block's shared memory.
using Shared = uint32_t;

/// A thread's part of 16 × 16 elements of 16 bits, or any other 16 bytes.
struct alignas(16) Fragment {
  uint32_t words[4];
};

/// A thread's part of 16 × 8 sums: columns 2c and 2c + 1 of row g, and then of row g + 8, where its
/// lane is 4g + c.
using Sums = float[4];

}  // namespace regard::cuda
