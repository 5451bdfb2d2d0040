// The forward pass: for each block of queries, one walk over the tiles of keys that it sees, with
// an online softmax. No more than one tile of scores exists at a time.
#include "attention/forward.h"

#include <algorithm>

#include "attention/classifier.h"
#include "attention/lookahead.h"
#include "attention/plan.h"
#include "attention/row_sums.h"
#include "attention/scorer.h"
#include "base/parallel.h"
#include "base/scratch.h"

namespace regard {
namespace {

using cpu::tile_keys;

template <class Real>
class Worker {
 public:
  Worker(const Problem& problem, const cpu::Kernels<Real>& kernels, const Classifier& classifier,
         int strips, Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        classifier_(classifier),
        scorer_(problem, kernels, classifier, arena),
        lookahead_(problem, classifier),
        values_(arena.take<Real>(packed_size(problem.value_dim))),
        scores_(arena.take<Real>(tile_keys * kernels.strip_rows)),
        saved_scores_(arena.take<Real>(tile_keys * kernels.strip_rows)) {
    const bool several_chunks = problem.key_len > RowSums<Real>::chunk_keys;
    for (int index = 0; index < strips; ++index) {
      queries_[index] = arena.take<Real>(scorer_.queries_size());
      sums_[index] = RowSums<Real>(problem.value_dim, kernels.strip_rows, several_chunks, arena);
    }
  }

  void run(const Block& block, const Block* next) {
    for (int index = 0; index < block.count; ++index) start(block, index);
    const KeyRange reach = classifier_.reach(block);
    for (int64_t key = reach.first_tile(); key < reach.end; key += tile_keys) {
      visit(block, next, key);
    }
    for (int index = 0; index < block.count; ++index) finish(block, index);
  }

 private:
  void start(const Block& block, int index) {
    const Sequence& sequence = block.sequence;
    scorer_.pack_queries(sequence, block.strips[index], queries_[index]);
    sums_[index].clear();
    if (!sequence.sinks) return;
    block.strips[index].for_each_row([&](int lane, int64_t head, int64_t /*query*/) {
      sums_[index].add_sink(lane, sequence.sinks.real<Real>(head));
    });
  }

  void visit(const Block& block, const Block* next, int64_t first_key) {
    TileClass classes[max_block_strips];
    const cpu::KeySpan needed = classifier_.classify(block, first_key, classes);
    if (needed.empty()) return;
    lookahead_.begin_tile(block, next, first_key);
    scorer_.begin_tile(block, first_key, needed);
    const cpu::RowRun values = block.sequence.v.run(block.kv_head(), first_key, problem_.value_dim);
    const bool not_finite = kernels_.products.pack_values(values, needed, values_);

    for (int index = 0; index < block.count; ++index) {
      if (classes[index].keys.empty()) continue;
      const Strip& strip = block.strips[index];
      const cpu::Tile<Real> tile{
          .data = scores_, .keys = classes[index].keys, .vectors = strip.vectors};
      RowSums<Real>& sums = sums_[index];
      const Real* rescale = sums.begin_tile(first_key);
      cpu::FetchQueue& fetch = plan_fetches(block, next, index);

      scorer_.score(queries_[index], tile, fetch);
      scorer_.adjust(strip, classes[index], tile);
      if (not_finite) std::copy_n(scores_, tile_keys * kernels_.strip_rows, saved_scores_);
      kernels_.absorb(tile, sums.softmax());
      scorer_.draw(strip, tile);
      scorer_.drop(tile);
      kernels_.products.accumulate(tile, values_, problem_.value_dim, rescale, sums.current(),
                                   fetch);
      if (not_finite) add_not_finite(values, tile.keys, strip.rows, sums.current());
    }
  }

  /// At a strip's last tile, also its outputs and the queries that will take its place.
  cpu::FetchQueue& plan_fetches(const Block& block, const Block* next, int index) {
    if (lookahead_.begin_strip(block, index)) {
      lookahead_.add(block.strips[index], block.sequence.out, problem_.value_dim);
      if (next != nullptr && index < next->count) {
        lookahead_.add(next->strips[index], next->sequence.q, problem_.head_dim);
      }
    }
    return lookahead_.queue();
  }

  /// Packing left NaN and Inf out of the values. This gives them to the rows that see their keys.
  void add_not_finite(const cpu::RowRun& values, cpu::KeySpan keys, int rows, Real* out) const {
    const int64_t pitch = kernels_.strip_rows;
    for (int key = keys.begin; key < keys.end; ++key) {
      const Real* score = saved_scores_ + key * pitch;
      if (std::count(score, score + rows, -infinity<Real>) == rows) continue;
      for (int column = 0; column < values.format.width; ++column) {
        const Real value = read_real<Real>(values.row(key) + column * values.format.column_stride,
                                           values.format.dtype);
        if (std::isfinite(value)) continue;
        for (int lane = 0; lane < rows; ++lane) {
          out[column * pitch + lane] += score[lane] == -infinity<Real> ? 0 : value;
        }
      }
    }
  }

  void finish(const Block& block, int index) {
    const Sequence& sequence = block.sequence;
    const Strip& strip = block.strips[index];
    RowSums<Real>& sums = sums_[index];
    const Real* weighted = sums.finish();
    Real factors[cpu::max_strip_rows];
    for (int lane = 0; lane < kernels_.strip_rows; ++lane) {
      factors[lane] = sums.state(lane).normaliser();
    }
    kernels_.store_strip(weighted, factors, strip.rows_in(sequence.out, problem_.value_dim));
    if (!sequence.lse && !sequence.state) return;
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      write_row_state(sums.state(lane), sequence.lse, sequence.state, head, query);
    });
  }

  const Problem& problem_;
  const cpu::Kernels<Real>& kernels_;
  const Classifier& classifier_;
  Scorer<Real> scorer_;
  Lookahead lookahead_;
  Real* values_;
  Real* scores_;
  Real* saved_scores_;
  Real* queries_[max_block_strips]{};
  RowSums<Real> sums_[max_block_strips];
};

/// Rows past a packed batch's last offset belong to no sequence, and so see no key.
template <class Real>
void clear_unowned_rows(const Problem& problem) {
  const int64_t first = problem.q_offsets.integer(problem.sequences(), problem.batch);
  for (int64_t head = 0; head < problem.heads; ++head) {
    clear_rows(problem.out.first().run(head, 0, problem.value_dim), first, problem.query_len);
    for (int64_t row = first; row < problem.query_len; ++row) {
      write_row_state(SoftmaxState<Real>{}, problem.lse.first(), problem.state.first(), head, row);
    }
  }
}

template <class Real>
void forward_in(const Problem& problem, Executor& executor) {
  const auto kernels = kernels_for<Real>(problem);
  if (problem.heads == 0 || problem.query_len == 0) return;
  const int workers = workers_for(executor, forward_operations(problem));
  const int64_t row_bytes = (problem.head_dim + problem.value_dim) * int64_t{sizeof(Real)};
  const Plan plan(problem, kernels.lanes, kernels.strip_rows, row_bytes, workers);

  const Scratch scratch(
      [&](Arena& arena) { return Classifier(problem, kernels.strip_rows, arena); }, workers,
      [&](const Classifier& classifier, Arena& arena) {
        return Worker<Real>(problem, kernels, classifier, plan.block_strips(), arena);
      });
  run_workers(executor, workers, plan.tasks(), [&](TaskQueue& queue, int number) {
    Worker<Real> worker = scratch.worker(number);
    plan.for_each_block(queue, true,
                        [&](const Block& block, const Block* next) { worker.run(block, next); });
  });
  if (problem.packed()) clear_unowned_rows<Real>(problem);
}

}  // namespace

void forward(const Problem& problem, Executor& executor) {
  if (problem.q.first().dtype == DType::float64) {
    forward_in<double>(problem, executor);
  } else {
    forward_in<float>(problem, executor);
  }
}

}  // namespace regard
