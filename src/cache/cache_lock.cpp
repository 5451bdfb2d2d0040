#include "cache/cache_lock.h"

#include "base/errors.h"
#include "base/os/system.h"

namespace regard {
namespace {

constinit std::atomic<int> forks = 0;

[[gnu::constructor]] void count_forks() {
  after_fork([] { ++forks; });
}

}  // namespace

struct CacheLock::Mutexes {
  template <class Lock>
  Lock take() {
    const std::scoped_lock held(door);
    return Lock(mutex);
  }

  int made_after = forks;
  std::mutex door;
  std::shared_mutex mutex;
  std::atomic<bool> is_writing = false;
};

CacheLock::CacheLock() : mutexes_(new Mutexes) {}

CacheLock::~CacheLock() {
  // The parent's may be held for good, and so cannot be destroyed.
  if (mutexes_.load()->made_after == forks) delete mutexes_;
}

bool CacheLock::is_torn() const {
  const Mutexes& current = *mutexes_;
  return current.made_after != forks && current.is_writing;
}

CacheLock::Mutexes& CacheLock::of_this_process() {
  Mutexes* current = mutexes_;
  if (current->made_after == forks) return *current;
  if (current->is_writing) {
    Checker("KVCache").refuse<std::runtime_error>(
        "this process was forked while another thread changed the cache, so it cannot be used "
        "here");
  }
  auto fresh = std::make_unique<Mutexes>();
  return mutexes_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

std::shared_lock<std::shared_mutex> CacheLock::reading() {
  return of_this_process().take<std::shared_lock<std::shared_mutex>>();
}

CacheLock::Writing::Writing(CacheLock& lock)
    : held_(lock.of_this_process().take<std::unique_lock<std::shared_mutex>>()),
      is_writing_(lock.of_this_process().is_writing) {
  is_writing_ = true;
}

}  // namespace regard
