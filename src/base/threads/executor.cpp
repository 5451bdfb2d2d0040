#include "regard/executor.h"

#include <atomic>
#include <charconv>
#include <memory>
#include <string>

#include "base/errors.h"
#include "base/limits.h"
#include "base/os/system.h"
#include "base/threads/thread_pool.h"

namespace regard {
namespace {

// Atomics rather than locks or guarded statics, which a `fork` could leave held for good.
constinit std::atomic<int> thread_count = 0;  // 0: not chosen yet
constinit std::atomic<ThreadPool*> shared_pool = nullptr;

// A child has none of the helper threads, so it abandons their pool and builds a new one.
[[gnu::constructor]] void forget_pool_after_fork() {
  after_fork([] { shared_pool = nullptr; });
}

ThreadPool& pool() {
  ThreadPool* existing = shared_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<ThreadPool>();
  return shared_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

int initial_thread_count() {
  const std::string text = environment("REGARD_NUM_THREADS");
  if (text.empty()) return usable_cpus();
  int count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1 || count > max_threads) {
    Checker("regard").refuse("REGARD_NUM_THREADS is \"", text, "\", expected 1 to ", max_threads);
  }
  return count;
}

class SerialExecutor final : public Executor {
 public:
  int worker_count() const override { return 1; }

  void run(int workers, Job job, void* context) override {
    for (int worker = 0; worker < workers; ++worker) job(context, worker);
  }
};

class PoolExecutor final : public Executor {
 public:
  int worker_count() const override {
    int unset = 0;
    if (thread_count == unset) thread_count.compare_exchange_strong(unset, initial_thread_count());
    return thread_count;
  }

  void run(int workers, Job job, void* context) override {
    if (workers > 1) {
      pool().run(workers, job, context);
    } else {
      serial_executor().run(workers, job, context);
    }
  }
};

constinit SerialExecutor serial;
constinit PoolExecutor pooled;

}  // namespace

Executor& default_executor() {
  return pooled;
}

Executor& serial_executor() {
  return serial;
}

void set_num_threads(int count) {
  Checker("set_num_threads").in_range("the count", count, 1, max_threads);
  thread_count = count;
}

}  // namespace regard
