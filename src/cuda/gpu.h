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

 protected:
  virtual int multiprocessors() const = 0;
  virtual void* scratch(int64_t bytes) = 0;
  virtual void upload(std::span<const std::byte> from, void* to) = 0;
  virtual void launch(Kernel kernel, const Variant& variant, int blocks, const Job& job) = 0;

 private:
  struct Launch {
    Kernel kernel;
    int64_t blocks;
  };

  /// Finds the scratch memory, and runs the preparations and then `launches`.
  void run(const Checker& check, const Problem& problem, Job& job, const Variant& variant,
           std::span<const Launch> launches);
};

}  // namespace regard::cuda
