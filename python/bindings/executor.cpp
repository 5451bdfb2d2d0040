#include <nanobind/stl/function.h>
#include <nanobind/stl/unique_ptr.h>

#include <bit>
#include <cstdint>
#include <stdexcept>

#include "bindings.h"
#include "regard/cuda.h"

namespace regard::python {
namespace {

/// PyTorch's own threads, through `torch_parallel_for` in its stable C interface. A second pool
/// would compete with PyTorch's workers, which spin between operations.
class TorchExecutor final : public Executor {
 public:
  TorchExecutor(std::uintptr_t parallel_for, int threads)
      : parallel_for_(std::bit_cast<ParallelFor>(parallel_for)), threads_(threads) {}

  int worker_count() const override { return threads_; }

  void run(int workers, Job job, void* context) override {
    struct Bound {
      Job job;
      void* context;
    } bound{.job = job, .context = context};
    const Range range = [](std::int64_t begin, std::int64_t end, void* data) {
      const auto& target = *static_cast<Bound*>(data);
      for (auto worker = begin; worker < end; ++worker) {
        target.job(target.context, static_cast<int>(worker));
      }
    };
    if (parallel_for_(0, workers, 1, range, &bound) != 0) {
      throw std::runtime_error("torch_parallel_for failed");
    }
  }

 private:
  using Range = void (*)(std::int64_t begin, std::int64_t end, void* data);
  using ParallelFor = std::int32_t (*)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                       Range range, void* data);

  ParallelFor parallel_for_;
  int threads_;
};

}  // namespace

void bind_executor(nb::module_& module) {
  const nb::class_<Executor> base(module, "Executor");
  nb::class_<TorchExecutor, Executor>(module, "TorchExecutor").def(nb::init<std::uintptr_t, int>());
  module.def("default_executor", default_executor, nb::rv_policy::reference);
  module.def("set_num_threads", set_num_threads);
#ifdef REGARD_HAS_CUDA
  using Address = std::uintptr_t;
  module.def("cuda_stream",
             [](int device, Address stream, const std::function<Address(std::int64_t)>& scratch,
                Address seed_offset) -> std::unique_ptr<Executor> {
               return std::make_unique<CudaStream>(
                   device, std::bit_cast<void*>(stream),
                   [scratch](std::int64_t bytes) { return std::bit_cast<void*>(scratch(bytes)); },
                   std::bit_cast<const std::uint64_t*>(seed_offset));
             });
#else
  module.attr("cuda_stream") = nb::none();
#endif
}

}  // namespace regard::python
