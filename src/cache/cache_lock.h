#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>

namespace regard {

/// Calls that change nothing run side by side. A writer holds the door while it waits for them, so
/// that a stream of readers cannot starve it.
///
/// The child of a `fork` has none of the threads that held it, so there it starts afresh. If one of
/// them was writing, what it guards is torn, and taking it throws std::runtime_error.
class CacheLock {
  struct Mutexes;

 public:
  CacheLock();
  ~CacheLock();
  CacheLock(const CacheLock&) = delete;
  CacheLock& operator=(const CacheLock&) = delete;

  class Writing {
   public:
    explicit Writing(CacheLock& lock);
    ~Writing() { is_writing_ = false; }
    Writing(const Writing&) = delete;
    Writing& operator=(const Writing&) = delete;

   private:
    std::unique_lock<std::shared_mutex> held_;
    std::atomic<bool>& is_writing_;
  };

  std::shared_lock<std::shared_mutex> reading();
  Writing writing() { return Writing(*this); }
  bool is_torn() const;

 private:
  Mutexes& of_this_process();

  std::atomic<Mutexes*> mutexes_;
};

}  // namespace regard
