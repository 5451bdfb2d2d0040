// Running numbered tasks on an executor.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

#include "base/os/float_mode.h"
#include "base/shapes.h"
#include "base/threads/interrupt.h"
#include "regard/executor.h"

namespace regard {

inline Executor& executor_or_default(Executor* executor) {
  return executor != nullptr ? *executor : default_executor();
}

/// How many workers a job of about `operations` multiply-adds deserves. Each should get a few
/// microseconds of work, or handing it over costs more than it saves.
inline int workers_for(const Executor& executor, double operations) {
  constexpr double operations_per_worker = 2.5e5;
  const double available = std::max(executor.worker_count(), 1);
  return static_cast<int>(std::clamp(operations / operations_per_worker, 1.0, available));
}

/// The same for a job that streams this many elements, each as costly as some 16 multiply-adds.
inline int workers_for_elements(const Executor& executor, std::int64_t elements) {
  return workers_for(executor, 16 * static_cast<double>(elements));
}

/// Hands out the numbers [0, tasks) in order, so that a task may wait for an earlier one.
class TaskQueue {
 public:
  explicit TaskQueue(std::int64_t tasks) : tasks_(tasks) {}

  std::optional<std::int64_t> claim() {
    const std::int64_t task = next_++;
    return task < tasks_ ? std::optional(task) : std::nullopt;
  }

  std::int64_t claimed() const { return next_; }

 private:
  std::int64_t tasks_;
  std::atomic<std::int64_t> next_ = 0;
};

/// Calls `function(queue, worker)` on up to `workers` workers that share a queue of `tasks` tasks,
/// in the kernels' floating-point mode. `function` must not throw.
template <class Function>
void run_workers(Executor& executor, int workers, std::int64_t tasks, const Function& function) {
  workers = static_cast<int>(std::clamp<std::int64_t>(tasks, 1, workers));
  struct Shared {
    const Function& function;
    TaskQueue queue;
    Interrupt::Job interrupt{};
  } shared{.function = function, .queue = TaskQueue(tasks)};

  const Executor::Job job = [](void* context, int worker) noexcept {
    auto& state = *static_cast<Shared*>(context);
    const KernelFloatMode mode;
    const Interrupt::Job::Worker serving(state.interrupt);
    state.function(state.queue, worker);
  };
  (workers > 1 ? executor : serial_executor()).run(workers, job, &shared);
  shared.interrupt.throw_if_abandoned();
}

/// Calls `function(task, worker)` for each task.
template <class Function>
void run_tasks(Executor& executor, int workers, std::int64_t tasks, const Function& function) {
  run_workers(executor, workers, tasks, [&](TaskQueue& queue, int worker) {
    while (const std::optional<std::int64_t> task = queue.claim()) function(*task, worker);
  });
}

/// One worker takes each such run of `run_rows`, in order.
constexpr std::int64_t rows_in_task = 64;

/// Calls `function(row)` for each of `rows` rows, in a job that streams `elements` elements in all.
/// Rows that are `independent` may be taken in shorter runs, so that even a few are shared.
template <class Function>
void run_rows(Executor& executor, std::int64_t rows, std::int64_t elements,
              const Function& function, bool independent = false) {
  const int workers = workers_for_elements(executor, elements);
  const std::int64_t run = independent
                               ? std::clamp<std::int64_t>(ceil_div(rows, workers), 1, rows_in_task)
                               : rows_in_task;
  run_tasks(executor, workers, ceil_div(rows, run), [&](std::int64_t task, int /*worker*/) {
    const std::int64_t end = std::min(rows, (task + 1) * run);
    for (std::int64_t row = task * run; row < end; ++row) function(row);
  });
}

}  // namespace regard
