#include "cpu/probes.h"

#include <atomic>

#include "base/threads/parallel.h"
#include "cpu/path.h"

namespace regard::cpu {
namespace {

auto multiplier_of(const Format& format) {
  const Path& path = active_path();
  if (format == formats::int8) {
    return path.find<IntegerProducts>(format, formats::rotated_int8)
        .target.probes.multiply_integers;
  }
  return format == formats::float64
             ? path.find<TileProducts<double>>(format, format).target.probes.multiply_float64
             : path.find<TileProducts<float>>(format, format).target.probes.multiply;
}

}  // namespace

double exercise(DType dtype, int64_t rounds, Executor& executor) {
  // Many small tasks, so that a worker that wakes late does not lower the figure.
  constexpr int64_t task_rounds = 10000;
  const auto loop = multiplier_of(format_of(dtype));
  const int workers = executor.worker_count();
  std::atomic<double> operations = 0;
  run_tasks(executor, workers, workers * ceil_div(rounds, task_rounds),
            [&](int64_t /*task*/, int /*worker*/) { operations += loop(task_rounds); });
  return operations;
}

int64_t read_through(std::span<const float> values, Executor& executor) {
  const auto loop = active_path().base().probes.read_through;
  const int workers = executor.worker_count();
  const int64_t share = std::ssize(values) / workers / 256 * 256;
  run_tasks(executor, workers, workers,
            [&](int64_t task, int /*worker*/) { loop(values.data() + task * share, share); });
  return workers * share * int64_t{sizeof(float)};
}

}  // namespace regard::cpu
