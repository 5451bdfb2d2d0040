// The fixed order in which the backward pass's tasks add to the sums that they share.
#pragma once

#include <atomic>
#include <limits>
#include <memory>
#include <thread>

#include "base/os/system.h"
#include "base/scratch.h"

namespace regard {

/// Every task walks its keys upwards, and adds at a key only once each earlier task that shares the
/// sum has gone past it. So neighbouring tasks run side by side, one just behind the other, and no
/// task ever waits for a later one.
class Turns {
 public:
  static constexpr int64_t all_keys = std::numeric_limits<int64_t>::max();

  Turns(int64_t tasks, Arena& arena) : passed_(arena.take<std::atomic<int64_t>>(tasks)) {
    if (passed_ != nullptr) std::uninitialized_value_construct_n(passed_, tasks);
  }

  /// Says that `task` will add nothing more below `key`.
  void pass(int64_t task, int64_t key) const {
    passed_[task].store(key, std::memory_order_release);
  }

  /// Whether the tasks from `oldest` up to `task` have all passed `key`.
  bool is_turn(int64_t oldest, int64_t task, int64_t key) const {
    while (oldest < task && passed(oldest) >= key) ++oldest;
    return oldest >= task;
  }

  /// Returns once the tasks from `oldest` up to `task` have all passed `key`. It moves `oldest`
  /// over those that have finished, so that they are not looked at again.
  void wait(int64_t& oldest, int64_t task, int64_t key) const {
    for (int64_t other = oldest; other < task; ++other) {
      for (int spins = 0; passed(other) < key; ++spins) {
        if (spins < 2000) {
          spin_pause();
        } else {
          std::this_thread::yield();  // The other worker may need this core.
        }
      }
      if (other == oldest && passed(other) == all_keys) ++oldest;
    }
  }

 private:
  int64_t passed(int64_t task) const { return passed_[task].load(std::memory_order_acquire); }

  std::atomic<int64_t>* passed_;
};

}  // namespace regard
