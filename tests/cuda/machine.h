// A software model of a GPU. It runs the kernels' own source, a block at a time, with a fiber for
// each thread. Blocks and threads go in a random order, and a copy lands only when it is waited
// for. It throws KernelMistake for a race or a read of unwritten shared memory, and where the
// threads of a warp or a block part ways before a step that needs them all.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "cuda/gpu.h"
#include "cuda/shared_memory.h"
#include "regard/cuda.h"

namespace regard::test {

/// A kernel has called `fail`.
class DeviceAssertion : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The model, or where hardware.cpp is linked in place of machine.cpp, a real GPU. That plants and
/// counts nothing.
class TestGpu final : public Executor, public cuda::Gpu {
 public:
  static const bool is_model;

  /// Its mistakes.
  struct Planted {
    /// One of `sites`, which then does nothing.
    std::string missing{};
    /// An element of the left operand changes places with its neighbour.
    bool wrong_fragment = false;
  };

  std::uint64_t seed = 0;
  int size = 1;  // In multiprocessors.
  bool runs_kernels = true;
  Planted planted;
  /// In place of scratch memory of its own.
  CudaStream::Scratch callers_scratch;

  /// Where the barriers and waits that have run stand in the source.
  std::set<std::string> sites;
  std::vector<std::pair<cuda::Kernel, cuda::Variant>> launched;
  int64_t bank_conflicts = 0;
  int64_t products = 0;
  int64_t scratch_bytes = 0;  // Of the last call that had any.

  int worker_count() const override { return 1; }
  void run(int workers, Job job, void* context) override {
    serial_executor().run(workers, job, context);
  }
  detail::Accelerator* accelerator() override { return this; }
  int device() const override { return 0; }

 private:
  int multiprocessors() const override { return size; }
  void* scratch(int64_t bytes) override;
  void launch(cuda::Kernel kernel, const cuda::Variant& variant, int blocks,
              const cuda::Job& job) override;

  std::shared_ptr<void> scratch_;
};

inline View on_gpu(const View& view) {
  return view.on(0);
}

struct ModelledKernel {
  void (*run)(const cuda::Job& job);
  int shared_bytes;

  template <class K>
  static ModelledKernel of() {
    return {K::run, K::shared_bytes};
  }
};

ModelledKernel find_modelled_kernel(cuda::Kernel kernel, const cuda::Variant& variant);

}  // namespace regard::test
