// The software model for the Python tests, which put it in the place of regard._core.cuda_stream.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/unique_ptr.h>

#include "cuda/machine.h"

NB_MODULE(modelled_gpu, module) {
  using Address = std::uintptr_t;
  module.def(
      "cuda_stream",
      [](int /*device*/, Address /*stream*/, const std::function<Address(std::int64_t)>& scratch,
         Address seed_offset) -> std::unique_ptr<regard::Executor> {
        auto gpu = std::make_unique<regard::test::TestGpu>();
        gpu->callers_scratch = [scratch](std::int64_t bytes) {
          return std::bit_cast<void*>(scratch(bytes));
        };
        gpu->seed_offset = std::bit_cast<const std::uint64_t*>(seed_offset);
        return gpu;
      });
}
