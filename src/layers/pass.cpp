#include "layers/pass.h"

#include <utility>

namespace regard::layers {
namespace {

constexpr int64_t largest_idle_stack = int64_t{256} << 20;

/// It is taken, not shared, for the same reason as a ScratchBuffer.
Stack& idle_stack() {
  thread_local Stack stack;
  return stack;
}

}  // namespace

Pass::Pass(Executor* executor, Stack* tape)
    : executor_(executor_or_default(executor)),
      kernels_(*cpu::active_path().base().layers),
      temporaries_(std::exchange(idle_stack(), {})),
      tape_(tape) {}

Pass::~Pass() {
  temporaries_.release({});
  if (temporaries_.capacity() <= largest_idle_stack) idle_stack() = std::move(temporaries_);
}

void add_rows(const Pass& pass, const ConstMatrix& rows, float* sums) {
  constexpr int64_t task_columns = 128;
  constexpr int64_t run = 64;  // Rows that are summed apart, which bounds the rounding error.
  run_tasks(pass.executor(), workers_for_elements(pass.executor(), rows.size() / 4),
            ceil_div(rows.columns, task_columns), [&](int64_t task, int /*worker*/) {
              const int64_t first = task * task_columns;
              const int64_t count = std::min(task_columns, rows.columns - first);
              for (int64_t begin = 0; begin < rows.rows; begin += run) {
                float partial[task_columns]{};
                for (int64_t row = begin; row < std::min(begin + run, rows.rows); ++row) {
                  const float* values = rows.row(row) + first;
                  for (int64_t i = 0; i < count; ++i) partial[i] += values[i];
                }
                for (int64_t i = 0; i < count; ++i) sums[first + i] += partial[i];
              }
            });
}

}  // namespace regard::layers
