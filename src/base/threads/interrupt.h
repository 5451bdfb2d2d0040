// Giving up a long call, as for Ctrl-C.
//
// The walk over tiles and the linear layers' product look for an interrupt. They end early, and
// `run_workers` then throws. Neither changes a cache, and a model takes back what it has appended.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>

namespace regard {

class Interrupted : public std::exception {};

/// While one lives, the calls of its thread ask `wanted` a few times a second, on that thread.
class Interrupt {
 public:
  explicit Interrupt(bool (*wanted)()) : wanted_(wanted), outer_(std::exchange(own, this)) {}
  ~Interrupt() { own = outer_; }
  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;

  /// While one lives, the thread's jobs are too brief to interrupt, and so spared the bookkeeping.
  class Pause {
   public:
    explicit Pause(bool pauses) : outer_(own) {
      if (pauses) own = nullptr;
    }
    ~Pause() { own = outer_; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    Interrupt* outer_;
  };

  /// What the workers of one job share. Making one on the calling thread is all that they need.
  class Job {
   public:
    /// While one lives, `poll` on this thread serves the job.
    class Worker {
     public:
      explicit Worker(Job& job) : job_(job), outer_(std::exchange(serving, &job)) {
        if (is_helper()) ++job_.helpers_;
      }
      ~Worker() {
        if (is_helper()) {
          --job_.helpers_;
        } else if (job_.interrupt_ != nullptr) {
          listen_for_the_helpers();
        }
        serving = outer_;
      }
      Worker(const Worker&) = delete;
      Worker& operator=(const Worker&) = delete;

     private:
      bool is_helper() const { return job_.interrupt_ != nullptr && job_.interrupt_ != own; }

      /// Only the caller can ask, and a helper may hold a task of seconds.
      void listen_for_the_helpers() const {
        for (int turn = 0; job_.helpers_ > 0 && !poll(); ++turn) {
          if (turn > 20'000) {
            std::this_thread::sleep_for(std::chrono::microseconds(100));
          } else if (turn > 5'000) {
            std::this_thread::yield();
          }
        }
      }

      Job& job_;
      Job* outer_;
    };

    void throw_if_abandoned() const {
      if (abandoned_) throw Interrupted();
    }

   private:
    friend class Interrupt;
    Interrupt* interrupt_ = own;
    std::atomic<bool> abandoned_ = false;
    std::atomic<int> helpers_ = 0;  // At work now.
  };

  /// Whether a worker should leave out what is left of its job. Call it every few microseconds to
  /// milliseconds of work.
  static bool poll() {
    Job* job = serving;
    if (job == nullptr || job->interrupt_ == nullptr) return false;
    if (job->interrupt_ == own && !job->abandoned_ && own->is_wanted()) job->abandoned_ = true;
    return job->abandoned_.load(std::memory_order_relaxed);
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool is_wanted() {
    constexpr unsigned polls_for_each_clock = 16;
    constexpr std::chrono::milliseconds period{200};
    if (++polls_ % polls_for_each_clock != 0) return false;
    const Clock::time_point now = Clock::now();
    if (asked_ == Clock::time_point()) asked_ = now;
    if (now - asked_ < period) return false;
    asked_ = now;
    return wanted_();
  }

  static inline constinit thread_local Interrupt* own = nullptr;
  static inline constinit thread_local Job* serving = nullptr;

  bool (*wanted_)();
  Interrupt* outer_;
  unsigned polls_ = 0;
  Clock::time_point asked_;
};

}  // namespace regard
