// Attention on NVIDIA GPUs. Link regard::cuda. docs/cuda.md says what it covers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "regard/executor.h"

namespace regard {

/// As the `executor` of attention, `merge` or `rope`, whose views are all `on(device)`, it queues
/// the call on a stream, and does not wait. Any other function takes it as `serial_executor()`.
class REGARD_API CudaStream final : public Executor {
 public:
  /// Gives device memory, aligned to 16 bytes, that stays valid until the stream has run the call.
  /// It is asked at most once in a call, before anything is queued.
  using Scratch = std::function<void*(std::int64_t bytes)>;

  /// `stream` is a cudaStream_t. Throws std::runtime_error, as the calls do, for what CUDA refuses.
  /// If you give `seed_offset`, in device memory, dropout adds it to the seed when the kernel runs.
  /// That is how each replay of a CUDA graph gets a seed of its own.
  CudaStream(int device, void* stream, Scratch scratch, const std::uint64_t* seed_offset = nullptr);
  ~CudaStream() override;

  int worker_count() const override { return 1; }
  void run(int workers, Job job, void* context) override {
    serial_executor().run(workers, job, context);
  }
  detail::Accelerator* accelerator() override { return accelerator_.get(); }

 private:
  std::unique_ptr<detail::Accelerator> accelerator_;
};

}  // namespace regard
