// A block's weights, a tile at a time. One walk over its keys finds each row's softmax, and a
// second scores them again.
#pragma once

#include "attention/call.h"
#include "attention/softmax_state.h"
#include "attention/tile/scorer.h"
#include "attention/tile/tile_walk.h"

namespace regard {

/// A checked call in which each query head counts as a KV head, so that a strip has one head's
/// rows.
struct Inspected {
  Inspected(const Checker& check, const ConstView& q, const ConstView& k,
            const AttentionOptions& options);

  template <class Real>
  cpu::TileKernels<Real> kernels() const {
    cpu::TileKernels<Real> chosen = kernels_for<Real>(problem);
    chosen.decode.most_rows = 0;
    return chosen;
  }

  /// Refuses a result that is not `heads` followed by `inner`, which has one or two axes.
  Output result(Checker::Name name, const View& view, DType type, const Dims& inner) const;

  Checker check;
  Problem problem;
  int64_t group;  // The query heads that share keys.
  Dims heads;     // (..., H)
  DType dtype;    // Of weights.
};

template <class Real>
class Weigher {
 public:
  Weigher(const Inspected& call, const cpu::TileKernels<Real>& kernels,
          const Classifier& classifier, int strips, Arena& arena)
      : call_(call),
        kernels_(kernels),
        classifier_(classifier),
        scorer_(call.problem, kernels, classifier, arena),
        scores_(arena.take<Real>(tile_size(kernels))),
        rows_(arena.take<Rows>(strips)) {
    for (cpu::Packed*& queries : std::span(queries_, strips)) {
      queries = scorer_.take_queries(arena);
    }
  }

  /// What is known of a strip's rows.
  struct Rows {
    Real max[cpu::max_strip_rows];
    Real sum[cpu::max_strip_rows];  // With the sink.
    Real normaliser[cpu::max_strip_rows];
    double key_sum[cpu::max_strip_rows];  // Without it.
  };
  const Rows& rows(int index) const { return rows_[index]; }

  /// Calls `visit(index, first_key, weights, sums)` for each strip's tiles, in the order of the
  /// keys, and `end_tile(first_key, keys)` when all strips have had one.
  template <class Visit, class EndTile>
  void walk(QueryBlock block, const Visit& visit, const EndTile& end_tile) {
    block.sequence.k.keep_head(block.kv_head() / call_.group);
    find_softmax(block);
    Real positions[cpu::max_strip_rows];
    Real exponents[cpu::max_strip_rows];
    Real distances[cpu::max_strip_rows];
    Real top[cpu::max_strip_rows];
    each_tile(
        block,
        [&](int index, int64_t first_key, const cpu::ScoreTile<Real>& tile) {
          const int64_t first =
              block.strips[index].first_query + block.sequence.query_offset - first_key;
          for (int lane = 0; lane < cpu::max_strip_rows; ++lane) {
            positions[lane] = static_cast<Real>(first) + static_cast<Real>(lane);
          }
          const cpu::Weighing<Real> sums{
              rows_[index].max, rows_[index].normaliser, positions, exponents, distances, top};
          kernels_.weigh(tile, sums);
          visit(index, first_key, tile, sums);
        },
        end_tile);
  }

 private:
  template <class Visit, class EndTile>
  void each_tile(const QueryBlock& block, const Visit& visit, const EndTile& end_tile) {
    for (TileWalk walk(classifier_, block); walk.advance();) {
      scorer_.begin_tile(block, walk.first_key, walk.needed);
      for (int index = 0; index < block.count; ++index) {
        const TileClass& tile_class = walk.classes[index];
        if (tile_class.keys.empty()) continue;
        const Strip& strip = block.strips[index];
        const cpu::ScoreTile<Real> tile = tile_class.tile(strip, scores_);
        scorer_.score(queries_[index], tile, nothing_to_prefetch_);
        scorer_.adjust(strip, tile_class, tile);
        visit(index, walk.first_key, tile);
      }
      end_tile(walk.first_key, walk.needed);
    }
  }

  void find_softmax(const QueryBlock& block) {
    for (int index = 0; index < block.count; ++index) {
      scorer_.pack_queries(block, block.strips[index], queries_[index]);
      rows_[index] = {};
      std::ranges::fill(rows_[index].max, -infinity<Real>);
    }
    each_tile(
        block,
        [&](int index, int64_t /*first_key*/, const cpu::ScoreTile<Real>& tile) {
          Rows& rows = rows_[index];
          Real sum[cpu::max_strip_rows]{};
          Real rescale[cpu::max_strip_rows];
          kernels_.absorb(tile, {.max = rows.max, .sum = sum, .rescale = rescale});
          for (int lane = 0; lane < block.strips[index].rows; ++lane) {
            rows.key_sum[lane] = rows.key_sum[lane] * rescale[lane] + sum[lane];
          }
        },
        [](int64_t /*first_key*/, cpu::KeySpan /*keys*/) {});

    const InputSlice& sinks = block.sequence.sinks;
    for (int index = 0; index < block.count; ++index) {
      Rows& rows = rows_[index];
      for (int lane = 0; lane < block.strips[index].rows; ++lane) {
        const SoftmaxState<Real> keys{rows.max[lane], static_cast<Real>(rows.key_sum[lane])};
        SoftmaxState<Real> all = keys;
        if (sinks) all.merge(SoftmaxState<Real>::of_one(sinks.real<Real>(block.kv_head())));
        rows.max[lane] = all.max;
        rows.sum[lane] = all.sum;
        rows.normaliser[lane] = all.normaliser();
        rows.key_sum[lane] = keys.share_of(all.max);
      }
      // Spare lanes get weights of 0.
      std::fill(rows.max + block.strips[index].rows, std::end(rows.max), infinity<Real>);
    }
  }

  const Inspected& call_;
  const cpu::TileKernels<Real>& kernels_;
  const Classifier& classifier_;
  Scorer<Real> scorer_;
  Real* scores_;
  Rows* rows_;
  cpu::Packed* queries_[max_block_strips]{};
  cpu::PrefetchQueue nothing_to_prefetch_;
};

}  // namespace regard
