// The forward pass: for each block of queries, one walk over the tiles of keys that it sees, with
// an online softmax. No more than one tile of scores exists at a time.
#include "attention/forward/forward.h"

#include <algorithm>
#include <mutex>

#include "attention/forward/tile_steps.h"
#include "attention/plan/key_split.h"
#include "attention/plan/schedule.h"
#include "base/scratch.h"
#include "base/threads/parallel.h"

namespace regard {
namespace {

/// What a task leaves of one chunk, where a block's keys are split.
template <class Real>
struct ChunkResult {
  ChunkResult(const Problem& problem, const QueryBlock& block, std::byte* memory) {
    Arena arena(memory);
    used = arena.take<bool>(block.count);
    for (Partial<Real>& strip : std::span(strips, block.count)) {
      strip = Partial<Real>::take(block.strips[0].rows, problem.value_dim, arena);
    }
    bytes = arena.used();
  }

  static int64_t measure(const Problem& problem, const QueryBlock& block) {
    return ChunkResult(problem, block, nullptr).bytes;
  }

  bool* used;  // Whether the strip saw any tile of the chunk.
  Partial<Real> strips[max_block_strips];
  int64_t bytes;
};

struct Shared {
  Classifier classifier;
  KeySplit split;
};

template <class Real>
class Worker {
 public:
  Worker(const Problem& problem, const cpu::TileKernels<Real>& kernels, const Shared& shared,
         int strips, Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        shared_(shared),
        steps_(problem, kernels, shared.classifier, arena) {
    for (StripState<Real>& strip : std::span(strips_, strips)) {
      strip = {
          .queries = steps_.scorer().take_queries(arena),
          .sums = {kernels.strip_rows, problem.value_dim, problem.key_len > shortest_chunk, arena},
          .skipper = problem.tolerance > 0 ? arena.take<Skipper<Real>>(1) : nullptr};
    }
  }

  const SkipReport& report() const { return report_; }

  void run(const QueryBlock& block, const QueryBlock* next) {
    for (int index = 0; index < block.count; ++index) {
      steps_.scorer().pack_queries(block, block.strips[index], strips_[index].queries);
      strips_[index].sums.clear(block.strips[index].rows);
    }
    if (problem_.tolerance > 0) prepare_to_skip(block);
    for (TileWalk tile(shared_.classifier, block); tile.advance();) {
      block.decodes ? steps_.decode(block, next, tile, strips_)
                    : steps_.prefill(block, next, tile, strips_);
    }
    for (int index = 0; problem_.tolerance > 0 && index < block.count; ++index)
      strips_[index].skipper->end();
    KeySplit::Heavy* whole = shared_.split.whole_of(block.task);
    if (whole != nullptr && !join_chunks(block, *whole)) return;
    for (int index = 0; index < block.count; ++index) finish(block, index);
  }

 private:
  /// The first and the nearest keys are looked at first. They usually have most of the weight, and
  /// so let the others be skipped from the start.
  void prepare_to_skip(const QueryBlock& block) {
    constexpr int64_t fewest_tiles = 20;  // With fewer, looking twice would cost too much.
    constexpr int64_t previewed_keys = 16;
    const Sequence& sequence = block.sequence;
    const bool apart = KeySplit::may_split(problem_, sequence);
    const std::tuple identity(sequence.index, block.kv_head(), block.strips[0].index);
    const bool known = std::exchange(previewed_, identity) == identity;
    for (int index = 0; index < block.count; ++index) {
      const Strip& strip = block.strips[index];
      const KeyRange reach =
          shared_.classifier.reach(sequence, strip.first_query, strip.last_query);
      const int64_t tiles = ceil_div(reach.end - reach.first_tile(), cpu::tile_keys);
      Skipper<Real>& skipper = *strips_[index].skipper;
      skipper.begin(problem_.tolerance, strip.rows, tiles, apart, report_);
      if (known) continue;
      const cpu::Softmax<Real> seed = skipper.begin_seed();
      if (apart ? block.chunks().count(reach) < 2 : tiles < fewest_tiles) continue;
      const KeyRange first{reach.begin, std::min(reach.begin + previewed_keys, reach.end)};
      const int64_t nearest = strip.first_query + sequence.query_offset - previewed_keys;
      const int64_t last = strip.last_query + sequence.query_offset;
      for (const KeyRange keys :
           {first, {std::max(nearest, first.end), std::min(last + 1, reach.end)}}) {
        for (int64_t key = keys.first_tile(); key < keys.end; key += cpu::tile_keys) {
          TileClass tile = shared_.classifier.classify(sequence, strip, key);
          tile.keys = overlap(tile.keys, within_tile(keys, key));
          if (!tile.keys.empty())
            steps_.preview(block, strip, strips_[index].queries, key, tile, seed);
        }
      }
    }
  }

  /// Leaves this chunk's result. If it was the last, merges them all and returns true.
  bool join_chunks(const QueryBlock& block, KeySplit::Heavy& whole) {
    const KeySplit& split = shared_.split;
    const ChunkResult<Real> own(problem_, block,
                                split.result(whole, split.part_of(whole, block.task)));
    for (int index = 0; index < block.count; ++index) {
      own.used[index] = !strips_[index].sums.empty();
      strips_[index].sums.copy(strips_[index].sums.finish(), own.strips[index]);
      strips_[index].sums.clear(block.strips[index].rows);
    }
    if (--whole.unfinished > 0) return false;
    for (int64_t part = 0; part < whole.parts; ++part) {
      const ChunkResult<Real> chunk(problem_, block, split.result(whole, part));
      for (int index = 0; index < block.count; ++index) {
        if (chunk.used[index]) strips_[index].sums.add(chunk.strips[index]);
      }
    }
    return true;
  }

  void finish(const QueryBlock& block, int index) {
    const Sequence& sequence = block.sequence;
    const Strip& strip = block.strips[index];
    const Partial<Real>& total = strips_[index].sums.finish();
    Real factors[cpu::max_strip_rows];
    for (int row = 0; row < strip.rows; ++row) {
      factors[row] = total.state(row).normaliser();
    }
    if (sequence.sinks || sequence.lse || sequence.state) {
      strip.for_each_row([&](int row, int64_t head, int64_t query) {
        SoftmaxState<Real> state = total.state(row);
        if (sequence.sinks) {  // A sink is one more key, whose value is 0.
          const Real factor =
              state.merge(SoftmaxState<Real>::of_one(sequence.sinks.real<Real>(head))).first;
          factors[row] = factor * state.normaliser();
        }
        write_row_state(state, sequence.lse, sequence.state, head, query);
      });
    }
    kernels_.store_scaled(total.weighted, factors, strip.rows_in(sequence.out, problem_.value_dim));
  }

  const Problem& problem_;
  const cpu::TileKernels<Real>& kernels_;
  const Shared& shared_;
  TileSteps<Real> steps_;
  StripState<Real> strips_[max_block_strips];
  std::tuple<int64_t, int64_t, int64_t> previewed_{-1, 0, 0};  // The parts of a block share that.
  SkipReport report_;
};

/// Rows past a packed batch's last offset belong to no sequence, and so see no key.
template <class Real>
void clear_uncovered_rows(const Problem& problem) {
  const int64_t first = problem.q_offsets.integer(problem.sequences(), problem.batch);
  for (int64_t head = 0; head < problem.heads; ++head) {
    clear_rows(problem.out.first().run(head, 0, problem.value_dim), first, problem.query_len);
    for (int64_t row = first; row < problem.query_len; ++row) {
      write_row_state(SoftmaxState<Real>{}, problem.lse.first(), problem.state.first(), head, row);
    }
  }
}

/// The caller has just written these, and a helper would wait for their cache lines one by one.
void prefetch_all(const auto&... objects) {
  const auto prefetch = [](const auto& object) {
    for (std::size_t offset = 0; offset < sizeof object; offset += cpu::cache_line)
      __builtin_prefetch(reinterpret_cast<const std::byte*>(&object) + offset);
  };
  (prefetch(objects), ...);
}

template <class Real>
void forward_in(const Problem& problem, Executor& executor) {
  const auto kernels = kernels_for<Real>(problem);
  if (problem.heads == 0 || problem.query_len == 0) return;
  const double operations = forward_operations(problem);
  const int workers = workers_for(executor, operations);
  const Interrupt::Pause brief(operations < 1e8);
  const Plan plan = forward_plan(problem, kernels, workers);

  const Scratch scratch(
      [&](Arena& arena) {
        const Classifier classifier(problem, kernels.strip_rows, arena);
        return Shared{classifier,
                      {problem, plan, classifier, workers, ChunkResult<Real>::measure, arena}};
      },
      workers,
      [&](const Shared& shared, Arena& arena) {
        return Worker<Real>(problem, kernels, shared, plan.block_strips(), arena);
      });
  const KeySplit& split = scratch.shared().split;
  std::mutex reporting;
  run_workers(executor, workers, split.tasks(), [&](TaskQueue& queue, int number) {
    if (workers > 1) prefetch_all(problem, plan, scratch, kernels);
    Worker<Real> worker = scratch.worker(number);
    if (plan.is_fixed() || split.tasks() <= workers) {
      const int64_t each = ceil_div(split.tasks(), workers);
      for (int64_t task = number * each; task < std::min((number + 1) * each, split.tasks());
           ++task) {
        if (const QueryBlock block = split.block(task); block.count > 0) worker.run(block, nullptr);
      }
    } else {
      Schedule(split.tasks(), 1, workers)
          .for_each_block(split, queue, [&](const QueryBlock& block, const QueryBlock* next) {
            worker.run(block, next);
          });
    }
    if (problem.report == nullptr) return;
    const std::scoped_lock lock(reporting);
    problem.report->tiles += worker.report().tiles;
    problem.report->skipped += worker.report().skipped;
    problem.report->bound = std::max(problem.report->bound, worker.report().bound);
  });
  if (problem.packed()) clear_uncovered_rows<Real>(problem);
}

}  // namespace

void forward(const Problem& problem, Executor& executor) {
  const KernelFloatMode mode;
  if (problem.q.first().dtype == DType::float64) {
    forward_in<double>(problem, executor);
  } else {
    forward_in<float>(problem, executor);
  }
}

}  // namespace regard
