#include "attention/backward/backward.h"

#include "attention/backward/worker.h"
#include "attention/plan/schedule.h"
#include "base/threads/parallel.h"

namespace regard {
namespace {

/// No task comes to the keys of a sequence without queries, or to rows past the last offsets.
void clear_unvisited_rows(const Problem& problem, const Differentials& differentials) {
  const auto clear_keys = [&](const OutputSlice& d_k, const OutputSlice& d_v, int64_t begin,
                              int64_t end) {
    clear_heads(d_k, problem.kv_heads, problem.head_dim, begin, end);
    clear_heads(d_v, problem.kv_heads, problem.value_dim, begin, end);
  };
  if (!problem.packed() && problem.heads > 0 && problem.query_len > 0) return;
  for (int64_t index = 0; index < problem.sequences(); ++index) {
    const Sequence sequence(problem, index);
    if (problem.heads > 0 && sequence.query_len > 0) continue;
    const SequenceDifferentials own(problem, differentials, sequence);
    clear_keys(own.d_k, own.d_v, 0, sequence.key_len);
  }
  if (!problem.packed()) return;
  const auto last = [&](const Input& offsets) {
    return offsets.integer(problem.sequences(), problem.batch);
  };
  clear_keys(differentials.d_k.first(), differentials.d_v.first(), last(problem.k_offsets),
             problem.key_len);
  clear_heads(differentials.d_q.first(), problem.heads, problem.head_dim, last(problem.q_offsets),
              problem.query_len);
}

template <class Real>
void backward_in(const Problem& problem, const Differentials& differentials, Executor& executor) {
  const auto kernels = kernels_for<Real>(problem);
  if (problem.heads == 0 || problem.query_len == 0) {
    for (const auto* sum : {&differentials.d_bias, &differentials.d_sinks, &differentials.d_w,
                            &differentials.d_alibi_slopes, &differentials.d_relative_bias}) {
      clear(*sum, executor);
    }
    if (problem.program == nullptr) return;
    for (const Table& table : problem.program->tables()) clear(table.gradient, executor);
    return;
  }
  const int workers = workers_for(executor, 2.5 * forward_operations(problem));
  const Plan plan = backward_plan(problem, kernels);
  const Scratch scratch(
      [&](Arena& arena) {
        return BackwardShared<Real>(problem, differentials, kernels, plan, workers, arena);
      },
      workers,
      [&](const BackwardShared<Real>& shared, Arena& arena) {
        return BackwardWorker<Real>(shared, plan.block_strips(), arena);
      });
  const BackwardShared<Real>& shared = scratch.shared();

  shared.clear(executor);
  // A worker that takes a whole head never waits, and keeps the head's sums in its own cache.
  const bool independent = !shared.joins_heads() && !(problem.packed() && plan.splits_heads());
  const Schedule schedule = independent ? Schedule(plan.tasks(), plan.blocks_of_a_head(), workers)
                                        : Schedule::one_by_one(plan.tasks());
  run_workers(executor, workers, schedule.claims(), [&](TaskQueue& queue, int number) {
    BackwardWorker<Real> worker = scratch.worker(number);
    schedule.for_each_block(plan, queue, [&](const QueryBlock& block, const QueryBlock* next) {
      worker.run(block, next);
    });
  });
  shared.finish();
}

}  // namespace

void backward(const Problem& problem, const Differentials& differentials, Executor& executor) {
  const KernelFloatMode mode;
  if (problem.q.first().dtype == DType::float64) {
    backward_in<double>(problem, differentials, executor);
  } else {
    backward_in<float>(problem, differentials, executor);
  }
  clear_unvisited_rows(problem, differentials);
}

}  // namespace regard
