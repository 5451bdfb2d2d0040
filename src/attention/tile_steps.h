// What the forward pass does with one tile of keys: for strips of queries, and for a few rows.
#pragma once

#include <algorithm>

#include "attention/lookahead.h"
#include "attention/not_finite.h"
#include "attention/row_sums.h"
#include "attention/scorer.h"

namespace regard {

/// One worker's. `queries` and `sums` have an entry for each strip of the block, and `next` is the
/// block that follows, or null.
template <class Real>
class TileSteps {
 public:
  TileSteps(const Problem& problem, const cpu::Kernels<Real>& kernels, const Classifier& classifier,
            Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        classifier_(classifier),
        scorer_(problem, kernels, classifier, arena),
        lookahead_(classifier),
        values_(arena.take<Real>(packed_size(problem.value_dim))),
        scores_(arena.take<Real>(tile_size())),
        saved_scores_(arena.take<Real>(tile_size())) {}

  const Scorer<Real>& scorer() const { return scorer_; }

  void prefill(const Block& block, const Block* next, int64_t first_key, Real* const* queries,
               RowSums<Real>* all_sums) {
    TileClass classes[max_block_strips];
    const cpu::KeySpan needed = classifier_.classify(block, first_key, classes);
    if (needed.empty()) return;
    lookahead_.begin_tile(block, next, first_key);
    scorer_.begin_tile(block, first_key, needed);
    const KeyRows::List values = block.sequence.v.tile(block.kv_head(), first_key, needed);
    const bool not_finite = kernels_.products.pack_rows(values, needed, true, values_);

    for (int index = 0; index < block.count; ++index) {
      if (classes[index].keys.empty()) continue;
      const Strip& strip = block.strips[index];
      const cpu::Tile<Real> tile{
          .data = scores_, .keys = classes[index].keys, .vectors = strip.vectors};
      RowSums<Real>& sums = all_sums[index];
      const Real* rescale = sums.begin_tile(block.chunks().index(first_key));
      cpu::FetchQueue& fetch = plan_fetches(block, next, index);

      scorer_.score(queries[index], tile, fetch);
      scorer_.adjust(strip, classes[index], tile);
      if (not_finite) std::copy_n(scores_, tile_size(), saved_scores_);
      kernels_.absorb(tile, sums.softmax());
      scorer_.draw(strip, tile);
      scorer_.drop(tile);
      kernels_.products.accumulate(tile, values_, problem_.value_dim, rescale, sums.weighted(),
                                   fetch);
      if (not_finite) add_not_finite(values, tile.keys, strip.rows, saved_score(), sums);
    }
  }

  void decode(const Block& block, const Block* next, int64_t first_key, Real* const* queries,
              RowSums<Real>* all_sums) {
    TileClass classes[max_block_strips];
    classifier_.classify(block, first_key, classes);
    const bool fetches = Lookahead::helps_decoding(block);
    for (int index = 0; index < block.count; ++index) {
      const cpu::KeySpan keys = classes[index].keys;
      if (keys.empty()) continue;
      const Strip& strip = block.strips[index];
      RowSums<Real>& sums = all_sums[index];
      const Real* rescale = sums.begin_tile(block.chunks().index(first_key));
      const KeyRows& source = block.sequence.v;
      const cpu::RowGroups values = source.groups(strip.kv_head, first_key, keys);
      const cpu::RowGroups coming =
          fetches ? lookahead_.next_keys(block, next, first_key, index) : cpu::RowGroups{};

      scorer_.begin_tile(block, first_key, keys);
      const cpu::RowTile<Real> tile =
          scorer_.score_rows(strip, queries[index], fetches ? values : coming);
      if (scorer_.has_options(classes[index])) adjust(strip, classes[index], tile);
      kernels_.decode.absorb(tile, sums.softmax());
      if (problem_.dropout) drop(strip, tile);

      const bool may_hide = classes[index].masked || classes[index].biased;
      if (!may_hide && source.has_groups(kernels_.lanes)) {
        kernels_.decode.accumulate(tile, values, rescale, sums.weighted(), coming);
        continue;
      }
      const KeyRows::List rows = source.tile(strip.kv_head, first_key, keys);
      const bool not_finite = kernels_.decode.pack_rows(rows, keys, may_hide, values_);
      kernels_.decode.accumulate(tile, packed_groups(kernels_, values_, problem_.value_dim),
                                 rescale, sums.weighted(), coming);
      if (not_finite) add_not_finite(rows, keys, strip.rows, saved_score(), sums);
    }
  }

 private:
  int tile_size() const { return cpu::tile_keys * kernels_.strip_rows; }

  auto saved_score() const {
    return [this](int row, int key) { return saved_scores_[key * kernels_.strip_rows + row]; };
  }

  /// The options are written once, for strips, so a tile of rows that has any is transposed.
  void adjust(const Strip& strip, const TileClass& tile_class,
              const cpu::RowTile<Real>& scores) const {
    const cpu::Tile<Real> tile{
        .data = saved_scores_, .keys = scores.keys, .vectors = strip.vectors};
    to_strip(kernels_, scores, saved_scores_);
    scorer_.cap(tile);
    scorer_.adjust(strip, tile_class, tile);
    to_rows(kernels_, saved_scores_, scores);
  }

  void drop(const Strip& strip, const cpu::RowTile<Real>& weights) const {
    const cpu::Tile<Real> tile{.data = scores_, .keys = weights.keys, .vectors = strip.vectors};
    to_strip(kernels_, weights, scores_);
    scorer_.draw(strip, tile);
    scorer_.drop(tile);
    to_rows(kernels_, scores_, weights);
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

  const Problem& problem_;
  const cpu::Kernels<Real>& kernels_;
  const Classifier& classifier_;
  Scorer<Real> scorer_;
  Lookahead lookahead_;
  Real* values_;
  Real* scores_;
  Real* saved_scores_;  // From before the softmax, to tell which keys are hidden.
};

}  // namespace regard
