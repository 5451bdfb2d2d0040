#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "regard/executor.h"

namespace regard {

/// Helper threads that join whichever jobs are open. Each caller works on its own job and takes the
/// workers that no helper has, so a job ends even if every helper is busy or none could be started.
/// Helpers never stop: a pool that has run must not be destroyed.
class ThreadPool {
 public:
  void run(int workers, Executor::Job job, void* context);

 private:
  struct Batch {
    Executor::Job job;
    void* context;
    int unclaimed;
    std::atomic<int> unfinished;
    Batch* next = nullptr;
  };

  void start_helpers(int count);
  [[noreturn]] void help();
  /// Runs one worker of an open batch, releasing the lock meanwhile.
  void work(Batch& batch, std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable finished_;
  Batch* open_ = nullptr;              // Batches with unclaimed workers, oldest first.
  std::atomic<bool> any_open_{false};  // For spinning without the lock.
  int helpers_ = 0;
};

}  // namespace regard
