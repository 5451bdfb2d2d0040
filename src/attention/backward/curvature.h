// What turns the backward pass into its own tangent along a direction, which is the product of a
// Hessian and that direction. See tangent/ for Ṡ, Ȯ and l̇.
//
//   Ṗ = P∘(Ṡ - l̇)     dṠ = dS∘(Ṡ - l̇) + P∘(dO·V̇ᵀ - dO·Ȯ)
//
// The pass goes on with these in place of P and dS, and dQ and dK get one more product each:
//
//   dQ̇ = dṠ·K + dS·K̇     dK̇ = dṠᵀ·Q + dSᵀ·Q̇     dV̇ = Ṗᵀ·dO
#pragma once

#include "attention/backward/query_products.h"
#include "attention/differentials.h"
#include "attention/tangent/score_tangent.h"

namespace regard {

/// One worker's.
template <class Real>
class Curvature {
 public:
  using ScoreTile = cpu::ScoreTile<Real>;

  Curvature(const Problem& problem, const Direction& direction,
            const cpu::TileKernels<Real>& kernels, int strips, Arena& arena)
      : problem_(problem),
        direction_(direction),
        kernels_(kernels),
        tangent_(problem, direction.inputs, kernels, strips, arena),
        d_keys_product_(kernels, strips, problem.head_dim, arena),
        moved_keys_(kernels, problem.head_dim, arena),
        moved_values_(take_packed<Real>(arena, packed_size(problem.value_dim))),
        d_weights_(arena.take<Real>(tile_size(kernels))),
        moved_outs_(arena.take<Real>(strip_size(problem.value_dim, kernels.strip_rows))),
        rows_(arena.take<Rows>(strips)) {}

  void begin_block(const QueryBlock& block) { tangent_.begin_block(block); }

  /// `d_outs` is the strip's dO.
  void start(const Strip& strip, int index, const Real* d_outs) {
    const Sequence& moved = tangent_.moved();
    const auto slice = [&](const Input& input) {
      return input.slice(moved.index, problem_.batch, moved.first_query);
    };
    Rows& rows = rows_[index] = {};
    d_keys_product_.set_rows(index, strip.rows_in(moved.q, problem_.head_dim), true);
    kernels_.load_strip(strip.rows_in(slice(direction_.out), problem_.value_dim), 1, moved_outs_);
    kernels_.dot_strips(d_outs, moved_outs_, problem_.value_dim, strip.vectors, rows.delta);
    const InputSlice lse = slice(direction_.lse);
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      rows.lse[lane] = read<Real>(lse.at(head, query));
    });
  }

  /// A sink is a key whose value is 0. Its gradient is its weight times `factor`, and this is the
  /// factor for that gradient's tangent.
  double sink_factor(int index, int lane, int64_t head, double factor) const {
    const InputSlice& sinks = tangent_.moved().sinks;
    const double moved = sinks ? sinks.real<double>(head) : 0;
    return factor * (moved - rows_[index].lse[lane]) - rows_[index].delta[lane];
  }

  void begin_tile(const QueryBlock& block, int64_t first_key, cpu::KeySpan needed) {
    const Sequence& moved = tangent_.moved();
    tangent_.begin_tile(block, first_key, needed);
    moved_keys_.begin_tile(moved.k, block.kv_head(), first_key, needed);
    value_panel_ =
        key_panel(kernels_.products, moved.v, block.kv_head(), first_key, needed, moved_values_);
  }

  /// Replaces P and dS by their tangents, and keeps dS.
  void move(const Scorer<Real>& scorer, const Strip& strip, int index, const cpu::Packed* d_outs,
            const ScoreTile& weights, Real* d_scores, const Real* capped,
            cpu::PrefetchQueue& prefetch) {
    const Real* tangent =
        tangent_.compute(index, scorer.place_of(strip), weights, capped, prefetch);
    ScoreTile d_weights = weights;
    d_weights.data = d_weights_;
    kernels_.products.score(d_outs, value_panel_, 1, d_weights, prefetch);
    scorer.drop(d_weights);
    Real* const kept = d_keys_product_.tile(index);
    std::copy_n(d_scores, tile_size(kernels_), kept);
    const Rows rows = rows_[index];
    for_each_score(kernels_, weights, [&, p = weights.data, dp = d_weights_](int at, int lane) {
      const Real change = tangent[at] - rows.lse[lane];
      const Real d_score = d_scores[at] * change + p[at] * (dp[at] - rows.delta[lane]);
      const Real weight = p[at] * change;
      d_scores[at] = p[at] == 0 ? 0 : d_score;
      p[at] = p[at] == 0 ? 0 : weight;
    });
  }

  /// Once `d_scores` has passed back through the softcap, whose slope moves too.
  void finish_strip(const Strip& strip, int index, const TileClass& tile_class, Real* d_scores,
                    const Real* capped, Real* d_queries, cpu::PrefetchQueue& prefetch) {
    const ScoreTile kept = tile_class.tile(strip, d_keys_product_.tile(index));
    if (problem_.softcap) {
      const auto cap = static_cast<Real>(*problem_.softcap);
      const Real* product = tangent_.product();
      kernels_.softcap_gradient(kept, capped, cap);
      for_each_score(kernels_, kept, [&](int at, int /*lane*/) {
        const Real bend = 2 * (capped[at] / cap) * (product[at] / cap);
        d_scores[at] -= kept.data[at] == 0 ? 0 : kept.data[at] * bend;
      });
    }
    kernels_.products.accumulate(kept, moved_keys_.rows_for(tile_class).panel,
                                 cpu::ones<Real>.data(), d_queries, prefetch);
  }

  /// Adds dSᵀ·Q̇ to the tile's packed dK.
  void add_to_keys(const QueryBlock& block, const TileWalk& walk, Real* d_keys,
                   cpu::PrefetchQueue& prefetch) const {
    cpu::SumTarget<Real> target = d_keys_product_.packed_target(d_keys);
    target.adds = true;
    d_keys_product_.multiply(block, walk, target, prefetch);
  }

 private:
  /// The tangents of each row's log-sum-exp and dO·O.
  struct Rows {
    Real lse[cpu::max_strip_rows];
    Real delta[cpu::max_strip_rows];
  };

  const Problem& problem_;
  const Direction& direction_;
  const cpu::TileKernels<Real>& kernels_;
  ScoreTangent<Real> tangent_;
  QueryProduct<Real> d_keys_product_;
  ValueTile<Real> moved_keys_;
  cpu::Packed* moved_values_;
  cpu::KeyPanel value_panel_{};
  Real* d_weights_;
  Real* moved_outs_;
  Rows* rows_;
};

}  // namespace regard
