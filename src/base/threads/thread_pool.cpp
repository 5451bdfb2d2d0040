#include "base/threads/thread_pool.h"

#include <chrono>
#include <exception>
#include <thread>

#include "base/os/system.h"

namespace regard {
namespace {

// About what waking a sleeping thread costs, so that spinning at most doubles it.
constexpr std::chrono::microseconds spin_time{100};

template <class Condition>
bool spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    spin_pause();
  }
  return true;
}

/// The lock is held for nanoseconds, and sleeping on it would cost microseconds.
void acquire(std::unique_lock<std::mutex>& lock) {
  if (!lock.try_lock() && !spin_until([&] { return lock.try_lock(); })) lock.lock();
}

}  // namespace

void ThreadPool::run(int workers, Executor::Job job, void* context) {
  Batch batch{.job = job, .context = context, .unclaimed = workers, .unfinished = workers};
  std::unique_lock lock(mutex_, std::defer_lock);
  acquire(lock);
  start_helpers(workers - 1);
  Batch** tail = &open_;
  while (*tail != nullptr) tail = &(*tail)->next;
  *tail = &batch;
  any_open_ = true;
  for (int helper = 1; helper < workers; ++helper) opened_.notify_one();

  while (batch.unclaimed > 0) work(batch, lock);
  lock.unlock();
  const auto done = [&] { return batch.unfinished == 0; };
  if (!spin_until(done)) {
    lock.lock();
    finished_.wait(lock, done);
  }
}

void ThreadPool::start_helpers(int count) {
  for (; helpers_ < count; ++helpers_) {
    try {
      std::thread([this] { help(); }).detach();
    } catch (const std::exception&) {
      return;  // Out of threads or memory: those that exist do the work.
    }
  }
}

void ThreadPool::help() {
  std::unique_lock lock(mutex_);
  while (true) {
    while (open_ != nullptr) work(*open_, lock);
    lock.unlock();
    const bool wanted = spin_until([&] { return any_open_.load(); });
    acquire(lock);
    if (!wanted) opened_.wait(lock, [&] { return open_ != nullptr; });
  }
}

void ThreadPool::work(Batch& batch, std::unique_lock<std::mutex>& lock) {
  const int worker = --batch.unclaimed;
  if (worker == 0) {
    Batch** link = &open_;
    while (*link != &batch) link = &(*link)->next;
    *link = batch.next;
    any_open_ = open_ != nullptr;
  }
  lock.unlock();
  batch.job(batch.context, worker);
  acquire(lock);
  if (--batch.unfinished == 0) finished_.notify_all();  // From here on `batch` may be gone.
}

}  // namespace regard
