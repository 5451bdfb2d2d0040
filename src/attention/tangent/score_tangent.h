// How the scores change along a direction. A dot above a letter marks such a tangent:
//
//   Ṡ = scale · (Q̇·Kᵀ + Q·K̇ᵀ) · (the softcap's slope) + the terms and the bias of the direction
#pragma once

#include "attention/tile/scorer.h"

namespace regard {

/// Calls `visit(place in the tile, lane)` for each of its scores.
template <class Real, class Visit>
void for_each_score(const cpu::Kernels<Real>& kernels, const cpu::ScoreTile<Real>& tile,
                    const Visit& visit) {
  const int pitch = kernels.strip_rows;
  const int lanes = tile.vectors * kernels.lanes;
  for (int key = tile.keys.begin, end = tile.keys.end; key < end; ++key) {
    for (int lane = 0; lane < lanes; ++lane) visit(key * pitch + lane, lane);
  }
}

/// One worker's. `direction` has the shapes of `problem`, and tangents in place of its inputs.
template <class Real>
class ScoreTangent {
 public:
  using ScoreTile = cpu::ScoreTile<Real>;

  ScoreTangent(const Problem& problem, const Problem& direction,
               const cpu::TileKernels<Real>& kernels, int strips, Arena& arena)
      : problem_(problem),
        direction_(direction),
        kernels_(kernels),
        keys_{take_packed<Real>(arena, packed_size(problem.head_dim)),
              take_packed<Real>(arena, packed_size(problem.head_dim))},
        product_(arena.take<Real>(tile_size(kernels))),
        tangent_(arena.take<Real>(tile_size(kernels))),
        bias_(arena.take<Real>(tile_size(kernels))) {
    for (auto& pair : std::span(queries_, strips)) {
      for (cpu::Packed*& queries : pair) {
        queries = take_packed<Real>(arena, strip_size(problem.head_dim, kernels.strip_rows));
      }
    }
  }

  void begin_block(const QueryBlock& block) {
    moved_.emplace(direction_, block.sequence.index);
    for (int index = 0; index < block.count; ++index) {
      for (const int side : {0, 1}) {
        const InputSlice& q = side == 0 ? block.sequence.q : moved_->q;
        kernels_.products.pack_queries(block.strips[index].rows_in(q, problem_.head_dim), scale(),
                                       queries_[index][side]);
      }
    }
  }

  /// The block's sequence in the direction.
  const Sequence& moved() const { return *moved_; }

  void begin_tile(const QueryBlock& block, int64_t first_key, cpu::KeySpan needed) {
    for (const int side : {0, 1}) {
      panels_[side] = key_panel(kernels_.products, side == 0 ? block.sequence.k : moved_->k,
                                block.kv_head(), first_key, needed, keys_[side]);
    }
  }

  /// Ṡ, in a tile like `scores`. `capped` has the scores after the softcap, if there is one.
  const Real* compute(int index, const TilePlace& place, const ScoreTile& scores,
                      const Real* capped, cpu::PrefetchQueue& prefetch) const {
    ScoreTile tile = scores;
    tile.data = product_;
    kernels_.products.score(queries_[index][1], panels_[0], scale(), tile, prefetch);
    tile.data = tangent_;
    kernels_.products.score(queries_[index][0], panels_[1], scale(), tile, prefetch);
    for_each_score(kernels_, tile, [product = product_, tangent = tangent_](int at, int /*lane*/) {
      product[at] = tangent[at] += product[at];
    });
    if (problem_.softcap) {
      kernels_.softcap_gradient(tile, capped, static_cast<Real>(*problem_.softcap));
    }
    std::apply(
        [&](const auto&... term) { ((term ? term.add(kernels_, place, tile) : void()), ...); },
        direction_.terms);
    if (moved_->bias) {
      kernels_.load_strip(place.strip.rows_in(moved_->bias, tile.keys.end, place.first_key), 1,
                          bias_);
      kernels_.passes.add_terms(tile, bias_, kernels_.strip_rows);
    }
    return tangent_;
  }

  /// The tangent of the last tile's scores before the softcap.
  const Real* product() const { return product_; }

 private:
  Real scale() const { return static_cast<Real>(problem_.scale); }

  const Problem& problem_;
  const Problem& direction_;
  const cpu::TileKernels<Real>& kernels_;
  std::optional<Sequence> moved_;
  cpu::Packed* queries_[max_block_strips][2]{};  // Q and Q̇
  cpu::Packed* keys_[2];
  cpu::KeyPanel panels_[2]{};
  Real* product_;
  Real* tangent_;
  Real* bias_;
};

}  // namespace regard
