// What all workers of a backward pass have in common.
#pragma once

#include "attention/backward/head_sums.h"
#include "attention/backward/sum_slots.h"
#include "attention/backward/table_sums.h"
#include "attention/mask/classifier.h"
#include "attention/plan/turns.h"

namespace regard {

template <class Real>
struct BackwardShared {
  BackwardShared(const Problem& problem, const Differentials& differentials,
                 const cpu::TileKernels<Real>& kernels, const Plan& plan, int workers, Arena& arena)
      : problem(problem),
        differentials(differentials),
        kernels(kernels),
        classifier(problem, kernels.strip_rows, arena),
        turns(plan.tasks(), arena),
        slots(problem, differentials, plan, workers, arena),
        d_bias(differentials.d_bias, problem.batch, Axes::head_row_column, scores(), arena),
        d_sinks(problem, plan, differentials.d_sinks, Axes::head, 1, arena),
        d_alibi_slopes(problem, plan, differentials.d_alibi_slopes, Axes::head, 1, arena),
        d_w(problem, plan, differentials.d_w, Axes::head_row_column, problem.head_dim, arena),
        d_relative_bias(differentials.d_relative_bias, problem.batch, Axes::head_row_column,
                        infinity<double>, arena),
        d_tables(problem.program, scores(), arena) {}

  double scores() const {
    return static_cast<double>(problem.sequences() * problem.heads * problem.query_len) *
           static_cast<double>(problem.key_len);
  }

  /// Whether tasks of different heads may add to the same sums.
  bool joins_heads() const { return d_bias.shared() || d_relative_bias || d_tables; }

  void clear(Executor& executor) const {
    d_bias.clear(executor);
    d_relative_bias.clear(executor);
    d_tables.clear(executor);
  }

  void finish() const {
    d_bias.finish();
    d_sinks.finish();
    d_alibi_slopes.finish();
    d_w.finish();
    d_relative_bias.finish();
    d_tables.finish();
  }

  const Problem& problem;
  const Differentials& differentials;
  const cpu::TileKernels<Real>& kernels;
  Classifier classifier;
  Turns turns;
  SumSlots<Real> slots;
  BroadcastSum d_bias;
  HeadSums d_sinks;
  HeadSums d_alibi_slopes;
  HeadSums d_w;
  BroadcastSum d_relative_bias;
  TableTotals d_tables;
};

}  // namespace regard
