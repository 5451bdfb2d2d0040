// `attention_weights`. A task owns whole rows of the result, so tasks share no sum.
#include "attention/inspect/weigher.h"
#include "base/threads/parallel.h"
#include "regard/inspection.h"

namespace regard {
namespace {

constexpr int weighed_strips = 8;

/// `count` nearly equal runs of `length` indices.
struct Bins {
  int64_t length;
  int64_t count;

  int64_t of(int64_t index) const { return index * count / length; }
  int64_t first(int64_t bin) const { return ceil_div(bin * length, count); }
};

struct WeightMap {
  Output out;
  Bins rows;
  Bins columns;
  std::optional<ConstView> chosen;

  /// Of one row of the result.
  KeyRange queries(int64_t row) const {
    if (!chosen) return {rows.first(row), rows.first(row + 1)};
    const int64_t query = read_integer(row_address(*chosen, {rows.count}, row), chosen->dtype());
    return {query, query + 1};
  }
};

template <class Real>
class MapWorker {
 public:
  MapWorker(const Inspected& call, const WeightMap& map, const cpu::TileKernels<Real>& kernels,
            const Classifier& classifier, Arena& arena)
      : problem_(call.problem),
        map_(map),
        kernels_(kernels),
        weigher_(call, kernels, classifier, weighed_strips, arena),
        pooled_(arena.take<Pooled>(weighed_strips)) {}

  void run(int64_t sequence, int64_t head, int64_t first_row, int64_t end_row) {
    out_ = map_.out.slice(sequence, problem_.batch);
    head_ = head;
    clear_rows(out_.run(head, 0, static_cast<int>(map_.columns.count)), first_row, end_row);
    QueryBlock block(problem_, 0, sequence);
    for (int64_t row = first_row; row < end_row; ++row) {
      const KeyRange queries = map_.queries(row);
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        Strip& strip = strip_for(block, query);
        Pooled& pooled = pooled_[block.count - 1];
        pooled.rows[strip.rows] = row;
        pooled.shares[strip.rows] = 1 / static_cast<double>(queries.end - queries.begin);
        strip.last_query = query;
        strip.vectors = static_cast<int>(ceil_div(++strip.rows, kernels_.lanes));
      }
    }
    weigh(block);
  }

 private:
  /// Where a strip's lanes go, and their sums for the column in hand.
  struct Pooled {
    int64_t rows[cpu::max_strip_rows];
    double shares[cpu::max_strip_rows];
    double sums[cpu::max_strip_rows];
    int64_t column;
  };

  /// A strip's queries are consecutive, and a block's rise.
  Strip& strip_for(QueryBlock& block, int64_t query) {
    if (block.count > 0) {
      Strip& last = block.strips[block.count - 1];
      if (query == last.last_query + 1 && last.rows < kernels_.strip_rows) return last;
      if (query <= last.last_query || block.count == weighed_strips) weigh(block);
    }
    pooled_[block.count] = {};
    return block.strips[block.count++] = {.kv_head = head_,
                                          .group = 1,
                                          .index = Strip::unplanned,
                                          .first_query = query,
                                          .last_query = query,
                                          .first_member = 0,
                                          .rows = 0,
                                          .vectors = 0};
  }

  void weigh(QueryBlock& block) {
    const bool exact = map_.columns.count == problem_.key_len &&
                       (map_.chosen || map_.rows.count == problem_.query_len);
    weigher_.walk(
        block,
        [&](int index, int64_t first_key, const cpu::ScoreTile<Real>& tile, const auto& /*sums*/) {
          const int rows = block.strips[index].rows;
          exact ? copy(pooled_[index], rows, first_key, tile)
                : pool(pooled_[index], rows, first_key, tile);
        },
        [](int64_t /*first_key*/, cpu::KeySpan /*keys*/) {});
    for (int index = 0; !exact && index < block.count; ++index) {
      end_column(pooled_[index], block.strips[index].rows);
    }
    block.count = 0;
  }

  void copy(const Pooled& pooled, int rows, int64_t first_key,
            const cpu::ScoreTile<Real>& tile) const {
    // `store_strip` reads whole blocks of columns, which fit the tile only from its first key.
    std::fill_n(tile.data, tile.keys.begin * kernels_.strip_rows, 0);
    cpu::RowList<std::byte> list{.rows = {}, .count = rows, .format = out_.format(tile.keys.end)};
    for (int lane = 0; lane < rows; ++lane) {
      list.rows[lane] = out_.at(head_, pooled.rows[lane], first_key);
    }
    kernels_.store_strip(tile.data, list);
  }

  void pool(Pooled& pooled, int rows, int64_t first_key, const cpu::ScoreTile<Real>& tile) const {
    for (int key = tile.keys.begin; key < tile.keys.end;) {
      const int64_t column = map_.columns.of(first_key + key);
      if (column != pooled.column) end_column(pooled, rows);
      pooled.column = column;
      const int64_t end =
          std::min<int64_t>(map_.columns.first(column + 1) - first_key, tile.keys.end);
      Real sums[cpu::max_strip_rows]{};
      for (; key < end; ++key) {
        const Real* weights = tile.data + key * kernels_.strip_rows;
        for (int lane = 0; lane < rows; ++lane) sums[lane] += weights[lane];
      }
      for (int lane = 0; lane < rows; ++lane) pooled.sums[lane] += sums[lane];
    }
  }

  void end_column(Pooled& pooled, int rows) const {
    double sum = 0;
    for (int lane = 0; lane < rows; ++lane) {
      sum += std::exchange(pooled.sums[lane], 0);
      if (lane + 1 < rows && pooled.rows[lane + 1] == pooled.rows[lane]) continue;
      std::byte* cell = out_.at(head_, pooled.rows[lane], pooled.column);
      write(cell,
            static_cast<Real>(read<Real>(cell) + std::exchange(sum, 0) * pooled.shares[lane]));
    }
  }

  const Problem& problem_;
  const WeightMap& map_;
  const cpu::TileKernels<Real>& kernels_;
  Weigher<Real> weigher_;
  Pooled* pooled_;
  OutputSlice out_;
  int64_t head_ = 0;
};

template <class Real>
void fill_map(const Inspected& call, const WeightMap& map, Executor& executor) {
  const Problem& problem = call.problem;
  const auto kernels = call.kernels<Real>();
  const int64_t queries_in_row = ceil_div(map.rows.length, map.rows.count);
  const int64_t task_rows = ceil_div(weighed_strips * kernels.strip_rows, queries_in_row);
  const int64_t parts = ceil_div(map.rows.count, task_rows);
  const int workers = workers_for(executor, forward_operations(problem));
  const Scratch scratch(
      [&](Arena& arena) { return Classifier(problem, kernels.strip_rows, arena); }, workers,
      [&](const Classifier& classifier, Arena& arena) {
        return MapWorker<Real>(call, map, kernels, classifier, arena);
      });
  run_tasks(executor, workers, problem.sequences() * problem.heads * parts,
            [&](int64_t task, int worker) {
              const int64_t first = (parts - 1 - task % parts) * task_rows;
              scratch.worker(worker).run(task / parts / problem.heads, task / parts % problem.heads,
                                         first, std::min(first + task_rows, map.rows.count));
            });
}

void weights_of(const ConstView& q, const ConstView& k, const std::optional<ConstView>& chosen,
                const View& out, const AttentionOptions& options) {
  const Inspected call(Checker("attention_weights"), q, k, options);
  const Checker& check = call.check;
  const int64_t queries = call.problem.query_len;
  const int64_t keys = call.problem.key_len;
  check.in_range("the rank of out", out.rank(), 2, Dims::max_rank);
  const Dims size{out.shape()[-2], out.shape()[-1]};
  if (chosen) {
    check.input("rows", *chosen, chosen->dtype(), {size[0]});
    check.integer("rows", *chosen);
    check.in_range("the number of rows", size[0], 0, max_length);
  } else {
    check.in_range("the number of rows", size[0], std::min<int64_t>(queries, 1), queries);
  }
  check.in_range("the number of columns", size[1], std::min<int64_t>(keys, 1), keys);
  const WeightMap map{.out = call.result("out", out, call.dtype, size),
                      .rows = {chosen ? size[0] : queries, size[0]},
                      .columns = {keys, size[1]},
                      .chosen = chosen};
  for (int64_t row = 0; chosen && row < size[0]; ++row) {
    check.in_range("an entry of rows", map.queries(row).begin, 0, queries - 1);
  }
  if (element_count(out.shape()) == 0) return;
  const auto fill = call.dtype == DType::float64 ? fill_map<double> : fill_map<float>;
  fill(call, map, executor_or_default(options.executor));
}

}  // namespace

void attention_weights(const ConstView& q, const ConstView& k, const View& out,
                       const AttentionOptions& options) {
  weights_of(q, k, std::nullopt, out, options);
}

void attention_weights(const ConstView& q, const ConstView& k, const ConstView& rows,
                       const View& out, const AttentionOptions& options) {
  weights_of(q, k, rows, out, options);
}

}  // namespace regard
