// Where the kernels get their threads.
#pragma once

#include "regard/export.h"

namespace regard {

namespace detail {
class Accelerator;
}  // namespace detail

/// Derive from this to run Regard on your own thread pool.
class REGARD_API Executor {
 public:
  using Job = void (*)(void* context, int worker) noexcept;

  virtual ~Executor() = default;

  /// How many workers can run at once.
  virtual int worker_count() const = 0;

  /// Calls `job(context, worker)` once for each worker in [0, workers), and returns when all those
  /// calls have. They may run on any threads, together or one after another, in any order.
  virtual void run(int workers, Job job, void* context) = 0;

  /// For Regard's own use.
  virtual detail::Accelerator* accelerator() { return nullptr; }
};

/// Regard's own pool. It starts threads when first needed, survives `fork`, and serves any number
/// of callers at once.
REGARD_API Executor& default_executor();

/// Runs everything on the calling thread: for calls made from your own workers.
REGARD_API Executor& serial_executor();

/// Sizes the default pool, the calling thread included. Without this call the size is
/// REGARD_NUM_THREADS, or else what the affinity mask and the cgroup's CPU quota allow.
REGARD_API void set_num_threads(int count);

}  // namespace regard
