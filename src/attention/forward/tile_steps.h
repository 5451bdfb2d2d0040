// The forward pass takes four steps for each strip of queries and each tile of keys:
//
//   score       S = scale · Q·Kᵀ
//   adjust      the options: softcap, ALiBi, bias and masks
//   absorb      the online softmax: P = exp(S - max), with a new max and sum for each row
//   accumulate  O = O · rescale + P·V
//
// `prefill` takes them with queries in the lanes, and `decode` for a few rows, with channels there.
#pragma once

#include <algorithm>

#include "attention/forward/not_finite.h"
#include "attention/forward/row_sums.h"
#include "attention/forward/skipper.h"
#include "attention/tile/lookahead.h"
#include "attention/tile/operands.h"
#include "attention/tile/scorer.h"

namespace regard {

/// What a worker keeps for each strip of its block.
template <class Real>
struct StripState {
  cpu::Packed* queries = nullptr;
  RowSums<Real> sums;
  Skipper<Real>* skipper = nullptr;  // Under a tolerance.
};

/// One worker's. `next` is the block that follows, or null.
template <class Real>
class TileSteps {
 public:
  TileSteps(const Problem& problem, const cpu::TileKernels<Real>& kernels,
            const Classifier& classifier, Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        scorer_(problem, kernels, classifier, arena),
        lookahead_(classifier),
        values_(kernels, problem.value_dim, arena),
        scores_(arena.take<Real>(tile_size(kernels_))),
        spare_(arena.take<Real>(tile_size(kernels_))) {}

  const Scorer<Real>& scorer() const { return scorer_; }

  void prefill(const QueryBlock& block, const QueryBlock* next, const TileWalk& walk,
               StripState<Real>* strips) {
    lookahead_.begin_tile(block, next, walk);
    scorer_.begin_tile(block, walk.first_key, walk.needed);
    const cpu::TileProducts<Real>& products = kernels_.products_for(block.in_int8);
    values_.use(products);
    values_.begin_tile(block.sequence.v, block.kv_head(), walk.first_key, walk.needed);

    for (int index = 0; index < block.count; ++index) {
      const TileClass& tile_class = walk.classes[index];
      if (tile_class.keys.empty()) continue;
      const Strip& strip = block.strips[index];
      StripState<Real>& state = strips[index];
      const cpu::ScoreTile<Real> tile = tile_class.tile(strip, scores_);
      const auto [values, not_finite] = values_.rows_for(tile_class);
      const auto [softmax, rescale] = begin_sums(block, walk, state);
      cpu::PrefetchQueue& prefetch = plan_prefetches(block, next, index);

      scorer_.score(state.queries, tile, prefetch);
      scorer_.adjust(strip, tile_class, tile);
      kernels_.absorb(tile, softmax);
      if (skips(state, softmax, rescale)) continue;
      scorer_.draw(strip, tile);
      scorer_.drop(tile);
      products.accumulate(tile, values, rescale, state.sums.weighted(), prefetch);
      if (not_finite) {
        restore_not_finite(strip, tile_class, values_.list(), state, [&](int row, int key) {
          return scores_[key * kernels_.strip_rows + row];
        });
      }
    }
  }

  void decode(const QueryBlock& block, const QueryBlock* next, const TileWalk& walk,
              StripState<Real>* strips) {
    const bool prefetches = block.prefetches;
    const KeyRows& source = block.sequence.v;
    for (int index = 0; index < block.count; ++index) {
      const TileClass& tile_class = walk.classes[index];
      const cpu::KeySpan keys = tile_class.keys;
      if (keys.empty()) continue;
      const Strip& strip = block.strips[index];
      StripState<Real>& state = strips[index];
      const auto [softmax, rescale] = begin_sums(block, walk, state);
      const cpu::RowSegments values = source.segments(strip.kv_head, walk.first_key, keys);
      const cpu::RowSegments coming =
          prefetches ? lookahead_.next_keys(block, next, walk, index) : cpu::RowSegments{};
      const bool wants_values =
          prefetches && (state.skipper == nullptr || !state.skipper->skipped_last());

      scorer_.begin_tile(block, walk.first_key, keys);
      const cpu::DecodeTile<Real> tile =
          scorer_.score_rows(strip, state.queries, wants_values ? values : coming);
      adjust(strip, tile_class, tile);
      kernels_.decode.absorb(tile, softmax);
      if (skips(state, softmax, rescale)) continue;
      if (problem_.dropout) drop(strip, tile);

      if (!tile_class.may_hide() && source.has_segments(kernels_.lanes, problem_.invariant)) {
        kernels_.decode.accumulate(tile, values, rescale, state.sums.weighted(), coming);
      } else {
        const KeyRows::List rows = source.tile(strip.kv_head, walk.first_key, keys);
        if (accumulate_packed(tile, rows, tile_class, rescale, state, coming)) {
          restore_not_finite(strip, tile_class, rows, state,
                             [&](int row, int key) { return tile.row(row)[key]; });
        }
      }
    }
  }

  /// Takes a tile into `softmax`, and into no weighted sum.
  void preview(const QueryBlock& block, const Strip& strip, const cpu::Packed* queries,
               int64_t first_key, const TileClass& tile_class, const cpu::Softmax<Real>& softmax) {
    scorer_.begin_tile(block, first_key, tile_class.keys);
    if (block.decodes) {
      const cpu::DecodeTile<Real> tile = scorer_.score_rows(strip, queries, {});
      adjust(strip, tile_class, tile);
      return kernels_.decode.absorb(tile, softmax);
    }
    const cpu::ScoreTile<Real> tile = tile_class.tile(strip, scores_);
    scorer_.score(queries, tile, lookahead_.queue());
    scorer_.adjust(strip, tile_class, tile);
    kernels_.absorb(tile, softmax);
  }

 private:
  /// Returns whether packing lost a NaN or Inf.
  bool accumulate_packed(const cpu::DecodeTile<Real>& weights, const KeyRows::List& values,
                         const TileClass& tile_class, const Real* rescale,
                         const StripState<Real>& state, const cpu::RowSegments& coming) const {
    const bool not_finite =
        kernels_.decode.pack_rows(values, weights.keys, tile_class.may_hide(), values_.buffer());
    kernels_.decode.accumulate_packed(
        weights, packed_segments(kernels_, values_.buffer(), problem_.value_dim), rescale,
        state.sums.weighted(), coming);
    return not_finite;
  }

  /// A weight of 0 does not tell whether its key is hidden, so this works that out again.
  template <class Weight>
  void restore_not_finite(const Strip& strip, const TileClass& tile_class,
                          const KeyRows::List& values, const StripState<Real>& state,
                          const Weight& weight) const {
    const cpu::ScoreTile<Real> visible = tile_class.tile(strip, spare_);
    std::fill_n(spare_, tile_size(kernels_), 0);
    scorer_.bias_and_hide(strip, tile_class, visible);
    add_not_finite(values, visible, kernels_.strip_rows, weight, state.sums);
  }

  /// The softmax that the tile joins, and what `RowSums::begin_tile` gives.
  static std::pair<cpu::Softmax<Real>, const Real*> begin_sums(const QueryBlock& block,
                                                               const TileWalk& walk,
                                                               StripState<Real>& state) {
    const Real* rescale = state.sums.begin_tile(block.chunks().index(walk.first_key));
    cpu::Softmax<Real> softmax = state.sums.softmax();
    if (state.skipper != nullptr) state.skipper->begin_tile(softmax, rescale == nullptr);
    return {softmax, rescale};
  }

  static bool skips(StripState<Real>& state, const cpu::Softmax<Real>& softmax,
                    const Real* rescale) {
    if (state.skipper == nullptr || !state.skipper->skips(softmax)) return false;
    if (rescale == nullptr) state.sums.clear_weighted();
    return true;
  }

  /// Options that change scores are written once, for strips, so the tile is transposed for them.
  void adjust(const Strip& strip, const TileClass& tile_class,
              const cpu::DecodeTile<Real>& scores) const {
    if (!scorer_.changes_scores(tile_class)) {
      if (tile_class.masked) scorer_.hide(strip, scores);
      return;
    }
    const cpu::ScoreTile<Real> tile{.data = spare_, .keys = scores.keys, .vectors = strip.vectors};
    to_strip(kernels_, scores, spare_);
    scorer_.cap(tile);
    scorer_.adjust(strip, tile_class, tile);
    to_rows(kernels_, spare_, scores);
  }

  void drop(const Strip& strip, const cpu::DecodeTile<Real>& weights) const {
    const cpu::ScoreTile<Real> tile{
        .data = scores_, .keys = weights.keys, .vectors = strip.vectors};
    to_strip(kernels_, weights, scores_);
    scorer_.draw(strip, tile);
    scorer_.drop(tile);
    to_rows(kernels_, scores_, weights);
  }

  /// At a strip's last tile, also its outputs and the queries that will take its place.
  cpu::PrefetchQueue& plan_prefetches(const QueryBlock& block, const QueryBlock* next, int index) {
    if (lookahead_.begin_strip(block, index)) {
      lookahead_.add(block.strips[index], block.sequence.out, problem_.value_dim);
      if (next != nullptr && index < next->count) {
        lookahead_.add(next->strips[index], next->sequence.q, problem_.head_dim);
      }
    }
    return lookahead_.queue();
  }

  const Problem& problem_;
  const cpu::TileKernels<Real>& kernels_;
  Scorer<Real> scorer_;
  Lookahead lookahead_;
  ValueTile<Real> values_;
  Real* scores_;
  Real* spare_;  // A second tile.
};

}  // namespace regard
