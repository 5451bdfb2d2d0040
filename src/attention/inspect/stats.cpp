// `attention_stats`. A block owns its rows' results, and adds to `received` in turn.
#include <numeric>

#include "attention/backward/broadcast_sum.h"
#include "attention/inspect/weigher.h"
#include "attention/plan/schedule.h"
#include "attention/plan/turns.h"
#include "base/threads/parallel.h"
#include "regard/inspection.h"

namespace regard {
namespace {

/// Of top keys, and of targets, for each query.
constexpr int64_t most_listed = 1024;

struct StatsResults {
  Output entropy, mean_distance, received, top_keys, top_weights, target_weights;
  Input targets;
  int top_count = 0;
  int target_count = 0;
};

struct StatsShared {
  Classifier classifier;
  Turns turns;
};

template <class Real>
class StatsWorker {
 public:
  StatsWorker(const Inspected& call, const StatsResults& results,
              const cpu::TileKernels<Real>& kernels, const StatsShared& shared, int strips,
              Arena& arena)
      : problem_(call.problem),
        results_(results),
        kernels_(kernels),
        turns_(shared.turns),
        weigher_(call, kernels, shared.classifier, strips, arena),
        sums_(arena.take<RowTotals>(strips)),
        top_(arena.take<Ranked>(int64_t{strips} * kernels.strip_rows * results.top_count)),
        target_ranges_(arena.take<KeyRange>(int64_t{strips} * results.target_count)),
        columns_(arena.take<Real>(cpu::tile_keys * kernels.lanes)) {}

  void run(const QueryBlock& block) {
    block_ = &block;
    oldest_ = std::max(oldest_, block.task - block.rank);
    targets_ = results_.targets.slice(block.sequence.index, problem_.batch);
    target_weights_ = own(results_.target_weights);
    const OutputSlice received = own(results_.received);
    for (int64_t key = 0; received && block.rank == 0 && key < problem_.key_len; ++key) {
      write(received.at(block.kv_head(), key), Real{0});
    }
    std::fill_n(columns_, cpu::tile_keys * kernels_.lanes, 0);
    for (int index = 0; index < block.count; ++index) start(index);
    weigher_.walk(
        block, [&](auto... arguments) { visit(arguments...); },
        [&](int64_t first_key, cpu::KeySpan keys) {
          if (received) add_received(received, first_key, keys);
        });
    turns_.pass(block.task, Turns::all_keys);
    for (int index = 0; index < block.count; ++index) finish(index);
  }

 private:
  struct RowTotals {
    double exponents[cpu::max_strip_rows];
    double distances[cpu::max_strip_rows];
  };

  struct Ranked {
    Real weight;
    std::int32_t key;
  };
  static constexpr auto beats = [](const Ranked& first, const Ranked& second) {
    return first.weight > second.weight ||
           (first.weight == second.weight && first.key < second.key);
  };

  OutputSlice own(const Output& array) const {
    return array.slice(block_->sequence.index, problem_.batch);
  }
  std::span<Ranked> top_of(int index, int lane) const {
    return {top_ + (int64_t{index} * kernels_.strip_rows + lane) * results_.top_count,
            static_cast<std::size_t>(results_.top_count)};
  }

  void start(int index) {
    const Strip& strip = block_->strips[index];
    sums_[index] = {};
    for (int lane = 0; lane < strip.rows; ++lane)
      std::ranges::fill(top_of(index, lane), Ranked{0, -1});
    for (int target = 0; target < results_.target_count; ++target) {
      KeyRange& range = target_ranges_[index * results_.target_count + target];
      range = {.begin = max_length, .end = 0};
      strip.for_each_row([&](int /*lane*/, int64_t head, int64_t query) {
        write(target_weights_.at(head, query, target), Real{0});
        const int64_t key = read_integer(targets_.at(head, query, target), targets_.dtype);
        if (key < 0 || key >= problem_.key_len) return;
        range = {.begin = std::min(range.begin, key), .end = std::max(range.end, key + 1)};
      });
    }
  }

  void visit(int index, int64_t first_key, const cpu::ScoreTile<Real>& tile,
             const cpu::Weighing<Real>& sums) {
    const Strip& strip = block_->strips[index];
    for (int lane = 0; lane < strip.rows; ++lane) {
      sums_[index].exponents[lane] += sums.exponents[lane];
      sums_[index].distances[lane] += sums.distances[lane];
    }
    for (int lane = 0; results_.top_count > 0 && lane < strip.rows; ++lane) {
      const std::span<Ranked> top = top_of(index, lane);
      if (sums.top[lane] > top.front().weight) rank(top, tile, lane, first_key);
    }
    if (results_.received) kernels_.add_columns(tile, columns_);
    const KeyRange keys{first_key + tile.keys.begin, first_key + tile.keys.end};
    for (int target = 0; target < results_.target_count; ++target) {
      const KeyRange& range = target_ranges_[index * results_.target_count + target];
      if (range.end <= keys.begin || range.begin >= keys.end) continue;
      strip.for_each_row([&](int lane, int64_t head, int64_t query) {
        const int64_t key = read_integer(targets_.at(head, query, target), targets_.dtype);
        if (key < keys.begin || key >= keys.end) return;
        write(target_weights_.at(head, query, target),
              tile.data[(key - first_key) * kernels_.strip_rows + lane]);
      });
    }
  }

  /// `top` is a heap with the lightest key first. Downwards, since in most heads the nearer keys
  /// are the heavier.
  void rank(std::span<Ranked> top, const cpu::ScoreTile<Real>& tile, int lane,
            int64_t first_key) const {
    for (int key = tile.keys.end - 1; key >= tile.keys.begin; --key) {
      const Ranked next{tile.data[key * kernels_.strip_rows + lane],
                        static_cast<std::int32_t>(first_key + key)};
      if (!beats(next, top.front())) continue;
      std::ranges::pop_heap(top, beats);
      top.back() = next;
      std::ranges::push_heap(top, beats);
    }
  }

  void add_received(const OutputSlice& received, int64_t first_key, cpu::KeySpan keys) {
    turns_.wait(oldest_, block_->task, first_key + cpu::tile_keys);
    for (int key = keys.begin; key < keys.end; ++key) {
      Real* lanes = columns_ + key * kernels_.lanes;
      std::byte* sum = received.at(block_->kv_head(), first_key + key);
      write(sum, read<Real>(sum) + std::accumulate(lanes, lanes + kernels_.lanes, Real{0}));
      std::fill_n(lanes, kernels_.lanes, 0);
    }
    turns_.pass(block_->task, first_key + cpu::tile_keys);
  }

  void finish(int index) const {
    const auto& rows = weigher_.rows(index);
    const OutputSlice entropy = own(results_.entropy);
    const OutputSlice distance = own(results_.mean_distance);
    const OutputSlice top_keys = own(results_.top_keys);
    const OutputSlice top_weights = own(results_.top_weights);
    block_->strips[index].for_each_row([&](int lane, int64_t head, int64_t query) {
      const double share = rows.key_sum[lane] * rows.normaliser[lane];  // What a sink leaves.
      const auto put = [&](const OutputSlice& slice, double value) {
        if (slice) write(slice.at(head, query), static_cast<Real>(share == 0 ? 0 : value));
      };
      put(entropy, share * std::log(double{rows.sum[lane]}) - sums_[index].exponents[lane]);
      put(distance, sums_[index].distances[lane] / share);
      std::ranges::sort_heap(top_of(index, lane), beats);
      for (int place = 0; const Ranked& each : top_of(index, lane)) {
        write(top_keys.at(head, query, place), each.key);
        write(top_weights.at(head, query, place++),
              std::isnan(share) ? static_cast<Real>(share) : each.weight);
      }
    });
  }

  const Problem& problem_;
  const StatsResults& results_;
  const cpu::TileKernels<Real>& kernels_;
  const Turns& turns_;
  Weigher<Real> weigher_;
  RowTotals* sums_;
  Ranked* top_;
  KeyRange* target_ranges_;
  Real* columns_;  // [key of the tile][lane]
  const QueryBlock* block_ = nullptr;
  InputSlice targets_;
  OutputSlice target_weights_;
  int64_t oldest_ = 0;
};

template <class Real>
void fill_stats(const Inspected& call, const StatsResults& results, Executor& executor) {
  const Problem& problem = call.problem;
  const auto kernels = call.kernels<Real>();
  const int workers = workers_for(executor, forward_operations(problem));
  // The blocks fix the order of the sums over queries, so they must not depend on the workers.
  const Plan plan(problem, kernels, 2 * (problem.head_dim + results.top_count) * sizeof(Real), 1);
  const Scratch scratch(
      [&](Arena& arena) {
        return StatsShared{{problem, kernels.strip_rows, arena}, {plan.tasks(), arena}};
      },
      workers,
      [&](const StatsShared& shared, Arena& arena) {
        return StatsWorker<Real>(call, results, kernels, shared, plan.block_strips(), arena);
      });
  run_workers(executor, workers, plan.tasks(), [&](TaskQueue& queue, int number) {
    StatsWorker<Real> worker = scratch.worker(number);
    Schedule::one_by_one(plan.tasks())
        .for_each_block(plan, queue, [&](const QueryBlock& block, const QueryBlock* /*next*/) {
          worker.run(block);
        });
  });
}

/// The length of the last axis of two views that come together.
int listed(const Checker& check, Checker::Name names, bool has_first,
           const std::optional<View>& second) {
  if (has_first != second.has_value()) check.refuse("one of ", names, " is given, expected both");
  if (!second) return 0;
  const int64_t count = second->rank() == 0 ? 0 : second->shape()[-1];
  check.in_range(std::string("the last axis of ").append(names), count, 0, most_listed);
  return static_cast<int>(count);
}

}  // namespace

void attention_stats(const ConstView& q, const ConstView& k, const AttentionStats& stats,
                     const AttentionOptions& options) {
  const Inspected call(Checker("attention_stats"), q, k, options);
  const Checker& check = call.check;
  const int64_t queries = call.problem.query_len;
  const int top =
      listed(check, "top_keys and top_weights", stats.top_keys.has_value(), stats.top_weights);
  const int targets =
      listed(check, "targets and target_weights", stats.targets.has_value(), stats.target_weights);
  const auto result = [&](Checker::Name name, const std::optional<View>& view, const Dims& inner) {
    const DType dtype = name == "top_keys" ? DType::int32 : call.dtype;
    return view ? call.result(name, *view, dtype, inner) : Output{};
  };
  StatsResults results{
      .entropy = result("entropy", stats.entropy, {queries}),
      .mean_distance = result("mean_distance", stats.mean_distance, {queries}),
      .received = result("received", stats.received, {call.problem.key_len}),
      .top_keys = result("top_keys", stats.top_keys, {queries, top}),
      .top_weights = result("top_weights", stats.top_weights, {queries, top}),
      .target_weights = result("target_weights", stats.target_weights, {queries, targets}),
      .targets = {},
      .top_count = top,
      .target_count = targets};
  if (stats.targets) {
    check.well_formed("targets", *stats.targets);
    check.integer("targets", *stats.targets);
    check.broadcasts("targets", *stats.targets, stats.target_weights->shape(), "(..., H, Lq, T)");
    results.targets = {*stats.targets, call.problem.batch, Axes::head_row_column};
  }
  if (element_count(call.heads) == 0) return;
  if (queries == 0) return clear(stats.received, executor_or_default(options.executor));
  const auto fill = call.dtype == DType::float64 ? fill_stats<double> : fill_stats<float>;
  fill(call, results, executor_or_default(options.executor));
}

}  // namespace regard
