// The compiled kernels, for code that nvcc does not compile.
#pragma once

#include "cuda/job.h"

namespace regard::cuda {

struct Entry {
  /// A __global__ function that takes a Job.
  const void* function;
  int shared_bytes;

  template <class K>
  static Entry of();
};

Entry find_entry(Kernel kernel, const Variant& variant);

/// On the current device. `stream` is a cudaStream_t.
void launch_on(void* stream, const Entry& entry, int blocks, const Job& job);

}  // namespace regard::cuda
