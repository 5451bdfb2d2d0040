// With P the weights and l the log-sum-exp,
//
//   l̇ = Σ_keys P∘Ṡ     Ȯ = (P∘Ṡ)·V + P·V̇ - l̇·O
#include "attention/tangent/tangent.h"

#include "attention/plan/schedule.h"
#include "attention/softmax_state.h"
#include "attention/tangent/score_tangent.h"
#include "attention/tile/tile_walk.h"

namespace regard {
namespace {

template <class Real>
class TangentWorker {
 public:
  TangentWorker(const Problem& problem, const Problem& direction,
                const cpu::TileKernels<Real>& kernels, const Classifier& classifier, int strips,
                Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        classifier_(classifier),
        scorer_(problem, kernels, classifier, arena),
        tangent_(problem, direction, kernels, strips, arena),
        values_(kernels, problem.value_dim, arena),
        moved_values_(kernels, problem.value_dim, arena),
        weights_(arena.take<Real>(tile_size(kernels))),
        spare_(arena.take<Real>(tile_size(kernels))),
        rows_(arena.take<Rows>(strips)) {
    for (int index = 0; index < strips; ++index) {
      queries_[index] = scorer_.take_queries(arena);
      sums_[index] = arena.take<Real>(strip_size(problem.value_dim, kernels.strip_rows));
    }
  }

  void run(const QueryBlock& block, const InputSlice& out, const InputSlice& state) {
    tangent_.begin_block(block);
    for (int index = 0; index < block.count; ++index) start(block, index, state);
    for (TileWalk walk(classifier_, block); walk.advance();) {
      scorer_.begin_tile(block, walk.first_key, walk.needed);
      tangent_.begin_tile(block, walk.first_key, walk.needed);
      values_.begin_tile(block.sequence.v, block.kv_head(), walk.first_key, walk.needed);
      moved_values_.begin_tile(tangent_.moved().v, block.kv_head(), walk.first_key, walk.needed);
      for (int index = 0; index < block.count; ++index) {
        const TileClass& tile_class = walk.classes[index];
        if (!tile_class.keys.empty()) visit(block.strips[index], index, tile_class);
      }
    }
    for (int index = 0; index < block.count; ++index) finish(block, index, out);
  }

 private:
  struct Rows {
    Real max[cpu::max_strip_rows];
    Real normaliser[cpu::max_strip_rows];
    double lse_tangent[cpu::max_strip_rows];
  };

  void start(const QueryBlock& block, int index, const InputSlice& states) {
    const Strip& strip = block.strips[index];
    scorer_.pack_queries(block, strip, queries_[index]);
    std::fill_n(sums_[index], strip_size(problem_.value_dim, kernels_.strip_rows), 0);
    Rows& rows = rows_[index] = {};
    std::ranges::fill(rows.max, infinity<Real>);  // Spare lanes get weights of 0.
    const InputSlice& moved_sinks = tangent_.moved().sinks;
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      const auto row = SoftmaxState<Real>::read_from(states.at(head, query), states.column_stride);
      rows.max[lane] = row.max;
      rows.normaliser[lane] = row.normaliser();
      if (!moved_sinks) return;
      const auto sink = SoftmaxState<Real>::of_one(block.sequence.sinks.real<Real>(head));
      rows.lse_tangent[lane] =
          sink.share_of(row.max) * row.normaliser() * moved_sinks.real<double>(head);
    });
  }

  void visit(const Strip& strip, int index, const TileClass& tile_class) {
    Rows& rows = rows_[index];
    const cpu::ScoreTile<Real> weights = tile_class.tile(strip, weights_);
    const cpu::ScoreTile<Real> moved = tile_class.tile(strip, spare_);
    scorer_.score(queries_[index], weights, nothing_to_prefetch_);
    const Real* tangent =
        tangent_.compute(index, scorer_.place_of(strip), weights, weights_, nothing_to_prefetch_);
    scorer_.adjust(strip, tile_class, weights);
    Real unused[cpu::max_strip_rows];
    kernels_.weigh(weights,
                   {rows.max, rows.normaliser, cpu::ones<Real>.data(), unused, unused, unused});
    for_each_score(kernels_, weights, [=, p = weights_, out = spare_](int at, int /*lane*/) {
      const Real product = p[at] * tangent[at];
      out[at] = p[at] == 0 ? 0 : product;
    });
    Real sums[cpu::max_strip_rows] = {};
    kernels_.passes.sum_terms(moved, sums, 0);
    for (int lane = 0; lane < strip.rows; ++lane) rows.lse_tangent[lane] += sums[lane];
    scorer_.draw(strip, weights);
    scorer_.drop(weights);
    scorer_.drop(moved);
    kernels_.products.accumulate(moved, values_.rows_for(tile_class).panel, cpu::ones<Real>.data(),
                                 sums_[index], nothing_to_prefetch_);
    kernels_.products.accumulate(weights, moved_values_.rows_for(tile_class).panel,
                                 cpu::ones<Real>.data(), sums_[index], nothing_to_prefetch_);
  }

  void finish(const QueryBlock& block, int index, const InputSlice& out) const {
    const Strip& strip = block.strips[index];
    const Sequence& moved = tangent_.moved();
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      const auto lse_tangent = static_cast<Real>(rows_[index].lse_tangent[lane]);
      kernels_.add_row(out.at(head, query), out.format(problem_.value_dim), -lse_tangent,
                       sums_[index] + lane * cpu::packed_pitch(problem_.value_dim));
      write(moved.lse.at(head, query), lse_tangent);
    });
    kernels_.store_scaled(sums_[index], cpu::ones<Real>.data(),
                          strip.rows_in(moved.out, problem_.value_dim));
  }

  const Problem& problem_;
  const cpu::TileKernels<Real>& kernels_;
  const Classifier& classifier_;
  Scorer<Real> scorer_;
  ScoreTangent<Real> tangent_;
  ValueTile<Real> values_;
  ValueTile<Real> moved_values_;
  Real* weights_;
  Real* spare_;
  Rows* rows_;
  cpu::Packed* queries_[max_block_strips]{};
  Real* sums_[max_block_strips]{};
  cpu::PrefetchQueue nothing_to_prefetch_;
};

template <class Real>
void tangent_in(const Problem& problem, const Problem& direction, const Input& out,
                const Input& state, Executor& executor) {
  const auto kernels = kernels_for<Real>(problem);
  const int workers = workers_for(executor, 2.5 * forward_operations(problem));
  const Plan plan = backward_plan(problem, kernels);
  const Scratch scratch(
      [&](Arena& arena) { return Classifier(problem, kernels.strip_rows, arena); }, workers,
      [&](const Classifier& classifier, Arena& arena) {
        return TangentWorker<Real>(problem, direction, kernels, classifier, plan.block_strips(),
                                   arena);
      });
  const Schedule schedule = Schedule::one_by_one(plan.tasks());
  run_workers(executor, workers, schedule.claims(), [&](TaskQueue& queue, int number) {
    TangentWorker<Real> worker = scratch.worker(number);
    schedule.for_each_block(plan, queue, [&](const QueryBlock& block, const QueryBlock* /*next*/) {
      const Sequence& sequence = block.sequence;
      worker.run(block, out.slice(sequence.index, problem.batch, sequence.first_query),
                 state.slice(sequence.index, problem.batch, sequence.first_query));
    });
  });
}

}  // namespace

void tangent(const Problem& problem, const Problem& direction, const Input& out, const Input& state,
             Executor& executor) {
  if (problem.heads == 0 || problem.query_len == 0) return;
  const KernelFloatMode mode;
  if (problem.q.first().dtype == DType::float64) {
    tangent_in<double>(problem, direction, out, state, executor);
  } else {
    tangent_in<float>(problem, direction, out, state, executor);
  }
  if (!problem.packed()) return;
  const int64_t covered = problem.q_offsets.integer(problem.sequences(), problem.batch);
  clear_heads(direction.out.first(), problem.heads, problem.value_dim, covered, problem.query_len);
  clear_heads(direction.lse.first(), problem.heads, 1, covered, problem.query_len);
}

}  // namespace regard
