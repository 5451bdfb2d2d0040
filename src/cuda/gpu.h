// Turns a Problem into launches. What launches them is CUDA, or the tests' software model.
#pragma once

#include <span>

#include "attention/accelerator.h"
#include "cuda/job.h"

namespace regard::cuda {

class Gpu : public detail::Accelerator {
 public:
  void forward(const Checker& check, const Problem& problem) final;
  void backward(const Checker& check, const Problem& problem,
                const Differentials& differentials) final;
  void merge(const Checker& check, std::span<const ConstView> outputs,
             std::span<const ConstView> lses, const View& out, const View& lse) final;
  void rope(const Checker& check, const ConstView& x, const ConstView& positions, const View& out,
            const RopeOptions& options, int dims) final;

  /// See `CudaStream`.
  const uint64_t* seed_offset = nullptr;

 protected:
  virtual int multiprocessors() const = 0;
  virtual void* scratch(int64_t bytes) = 0;
  virtual void launch(Kernel kernel, const Variant& variant, int blocks, const Job& job) = 0;

 private:
  struct Launch {
    Kernel kernel;
    int64_t blocks;
  };

  /// Finds the scratch memory, and runs the preparations and then `launches`.
  void run(const Checker& check, Job& job, const Variant& variant,
           std::span<const Launch> launches);
  void run_rows(const Checker& check, Kernel kernel, Job job);
};

}  // namespace regard::cuda
