// The forward pass: for each block of queries, one walk over the tiles of keys that it sees, with
// an online softmax. No more than one tile of scores exists at a time.
#include "attention/forward.h"

#include <algorithm>

#include "attention/adjust.h"
#include "attention/classifier.h"
#include "attention/lookahead.h"
#include "attention/plan.h"
#include "attention/softmax_state.h"
#include "base/parallel.h"
#include "base/scratch.h"

namespace regard {
namespace {

using cpu::tile_keys;

template <class Real>
struct StripMemory {
  Real* queries;  // [head_dim][strip_rows]
  Real* out;      // [value_dim][strip_rows], not yet divided by the sum
  cpu::Softmax<Real> softmax;
  bool started;  // Whether `out` holds anything.
};

/// One worker's memory.
template <class Real>
struct Workspace {
  Workspace(const Problem& problem, int64_t strip_rows, int strip_count, Arena& arena)
      : keys(arena.take<Real>(int64_t{tile_keys} * cpu::packed_pitch(problem.head_dim))),
        values(arena.take<Real>(int64_t{tile_keys} * cpu::packed_pitch(problem.value_dim))),
        scores(arena.take<Real>(tile_keys * strip_rows)),
        spare(arena.take<Real>(tile_keys * strip_rows)) {
    for (int index = 0; index < strip_count; ++index) {
      strips[index] = {
          .queries = arena.take<Real>(round_up(problem.head_dim, cpu::max_lanes) * strip_rows),
          .out = arena.take<Real>(round_up(problem.value_dim, cpu::max_lanes) * strip_rows),
          .softmax = {arena.take<Real>(strip_rows), arena.take<Real>(strip_rows),
                      arena.take<Real>(strip_rows)},
          .started = false};
    }
  }

  Real* keys;
  Real* values;
  Real* scores;
  Real* spare;
  StripMemory<Real> strips[max_block_strips];
};

template <class Real>
class BlockPass {
 public:
  BlockPass(const Problem& problem, const cpu::Kernels<Real>& kernels, const Classifier& classifier,
            const Block& block, const Block* next, Workspace<Real>& memory)
      : problem_(problem),
        kernels_(kernels),
        classifier_(classifier),
        block_(block),
        sequence_(block.sequence),
        memory_(memory),
        adjuster_{problem, kernels, classifier, block.sequence, memory.spare},
        lookahead_(problem, classifier, block, next) {}

  void run() {
    for (int index = 0; index < block_.count; ++index)
      start(block_.strips[index], memory_.strips[index]);
    const KeyRange reach = classifier_.reach(block_);
    for (int64_t key = reach.begin - reach.begin % tile_keys; key < reach.end; key += tile_keys) {
      lookahead_.begin_tile(key, reach);
      visit(key);
    }
    for (int index = 0; index < block_.count; ++index)
      finish(block_.strips[index], memory_.strips[index]);
  }

 private:
  Real scale() const { return static_cast<Real>(problem_.scale); }

  void start(const Strip& strip, StripMemory<Real>& state) const {
    state.started = false;
    kernels_.products.pack_queries(strip.rows_in(sequence_.q, problem_.head_dim), scale(),
                                   state.queries);
    std::fill_n(state.softmax.max, kernels_.strip_rows, -infinity<Real>);
    std::fill_n(state.softmax.sum, kernels_.strip_rows, 0);
    if (!sequence_.sinks) return;
    // A sink is a first key whose value is 0.
    strip.for_each_row([&](int lane, int64_t head, int64_t /*query*/) {
      const auto sink = SoftmaxState<Real>::of_one(
          read_real<Real>(sequence_.sinks.at(head), sequence_.sinks.dtype));
      state.softmax.max[lane] = sink.max;
      state.softmax.sum[lane] = sink.sum;
    });
  }

  void visit(int64_t first_key) {
    TileClass tiles[max_block_strips];
    const cpu::KeySpan needed = classifier_.classify(block_, first_key, tiles);
    if (needed.empty()) return;

    const int64_t kv_head = block_.kv_head();
    const cpu::RowRun values = sequence_.v.run(kv_head, first_key, problem_.value_dim);
    const cpu::Products<Real>& products = kernels_.products;
    products.pack_keys(sequence_.k.run(kv_head, first_key, problem_.head_dim), needed,
                       memory_.keys);
    const bool not_finite = products.pack_values(values, needed, memory_.values);

    for (int index = 0; index < block_.count; ++index) {
      if (tiles[index].keys.empty()) continue;
      const Strip& strip = block_.strips[index];
      StripMemory<Real>& state = memory_.strips[index];
      const cpu::Tile<Real> tile{
          .data = memory_.scores, .keys = tiles[index].keys, .vectors = strip.vectors};
      cpu::FetchQueue& fetch = lookahead_.during_strip(index);

      products.score(state.queries, memory_.keys, problem_.head_dim, scale(), tile, fetch);
      adjuster_.cap(tile);
      adjuster_.shift_and_hide(strip, first_key, tiles[index], tile);
      if (not_finite) std::copy_n(tile.data, tile_keys * kernels_.strip_rows, memory_.spare);
      kernels_.absorb(tile, state.softmax);
      products.accumulate(tile, memory_.values, problem_.value_dim,
                          state.started ? state.softmax.rescale : nullptr, state.out, fetch);
      if (not_finite) add_not_finite(values, tile.keys, memory_.spare, strip.rows, state.out);
      state.started = true;
    }
  }

  /// Packing left NaN and Inf out of the values. This gives them to the rows that see their keys.
  void add_not_finite(const cpu::RowRun& values, cpu::KeySpan keys, const Real* scores, int rows,
                      Real* out) const {
    const int64_t pitch = kernels_.strip_rows;
    for (int key = keys.begin; key < keys.end; ++key) {
      const Real* score = scores + key * pitch;
      if (std::count(score, score + rows, -infinity<Real>) == rows) continue;
      for (int column = 0; column < values.format.width; ++column) {
        const Real value = read_real<Real>(values.row(key) + column * values.format.column_stride,
                                           values.format.dtype);
        if (std::isfinite(value)) continue;
        for (int lane = 0; lane < rows; ++lane)
          out[column * pitch + lane] += score[lane] == -infinity<Real> ? 0 : value;
      }
    }
  }

  void finish(const Strip& strip, const StripMemory<Real>& state) const {
    const auto row = [&](int lane) {
      return SoftmaxState<Real>{state.softmax.max[lane], state.softmax.sum[lane]};
    };
    if (!state.started) std::fill_n(state.out, problem_.value_dim * kernels_.strip_rows, 0);
    Real* factors = state.softmax.rescale;
    for (int lane = 0; lane < kernels_.strip_rows; ++lane) factors[lane] = row(lane).normaliser();
    kernels_.store_strip(state.out, factors, strip.rows_in(sequence_.out, problem_.value_dim));
    if (!sequence_.lse && !sequence_.state) return;
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      write_row_state(row(lane), sequence_.lse, sequence_.state, head, query);
    });
  }

  const Problem& problem_;
  const cpu::Kernels<Real>& kernels_;
  const Classifier& classifier_;
  const Block& block_;
  const Sequence& sequence_;
  Workspace<Real>& memory_;
  Adjuster<Real> adjuster_;
  Lookahead lookahead_;
};

/// Rows past a packed batch's last offset belong to no sequence, and so see no key.
template <class Real>
void clear_unowned_rows(const Problem& problem) {
  const int64_t first = problem.q_offsets.integer(problem.sequences(), problem.batch);
  const OutputSlice& out = problem.out.first();
  clear_rows(out, problem.heads, first, problem.query_len, problem.value_dim);
  for (int64_t row = first; row < problem.query_len; ++row) {
    for (int64_t head = 0; head < problem.heads; ++head) {
      write_row_state(SoftmaxState<Real>{}, problem.lse.first(), problem.state.first(), head, row);
    }
  }
}

template <class Real>
void forward_in(const Problem& problem, Executor& executor) {
  const auto kernels = cpu::kernels_for<Real>(problem.q.first().dtype, problem.k.first().dtype);
  if (problem.heads == 0 || problem.query_len == 0) return;
  const int workers = workers_for(executor, forward_operations(problem));
  const int64_t row_bytes = (problem.head_dim + problem.value_dim) * int64_t{sizeof(Real)};
  const Plan plan(problem, kernels.lanes, kernels.strip_rows, row_bytes, workers);

  const auto make_classifier = [&](Arena& arena) {
    return Classifier(problem, kernels.strip_rows, arena);
  };
  const auto make_workspace = [&](Arena& arena) {
    return Workspace<Real>(problem, kernels.strip_rows, plan.block_strips(), arena);
  };
  const int64_t worker_bytes = Arena::measure(make_workspace);
  const Scratch scratch(workers * worker_bytes + Arena::measure(make_classifier));
  Arena shared(scratch.data() + workers * worker_bytes);
  const Classifier classifier = make_classifier(shared);

  run_workers(executor, workers, plan.tasks(), [&](TaskQueue& queue, int worker) {
    Arena own(scratch.data() + worker * worker_bytes);
    Workspace<Real> memory = make_workspace(own);
    plan.for_each_block(queue, [&](const Block& block, const Block* next) {
      BlockPass<Real>(problem, kernels, classifier, block, next, memory).run();
    });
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
