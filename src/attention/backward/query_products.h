// A sum over a block's queries: dV = Pᵀ·dO, or dK = dSᵀ·Q.
#pragma once

#include <algorithm>

#include "attention/tile/layouts.h"
#include "attention/tile/tile_walk.h"
#include "base/scratch.h"
#include "cpu/path.h"

namespace regard {

/// It keeps a tile for each of the block's strips, which the backward pass computes in.
template <class Real>
class QueryProduct {
 public:
  QueryProduct(const cpu::TileKernels<Real>& kernels, int strips, int width, Arena& arena)
      : kernels_(kernels),
        width_(width),
        tiles_(arena.take<Real>(strips * tile_size(kernels))),
        rows_(arena.take<cpu::Packed>(strips * strip_bytes())) {}

  void set_rows(int index, const cpu::RowList<const std::byte>& rows, bool finite_only) const {
    kernels_.products.pack_rows(rows, {.begin = 0, .end = rows.count}, finite_only,
                                rows_ + index * strip_bytes());
  }

  Real* tile(int index) const { return tiles_ + index * tile_size(kernels_); }

  cpu::SumTarget<Real> packed_target(Real* packed) const {
    return {.data = packed, .pitch = cpu::packed_pitch(width_), .zero = -Real{0}};
  }

  /// Writes the rows `walk.needed` of `out`.
  void multiply(const QueryBlock& block, const TileWalk& walk, const cpu::SumTarget<Real>& out,
                cpu::PrefetchQueue& prefetch) const {
    cpu::ScoreTile<Real> tiles[max_block_strips];
    for (int index = 0; index < block.count; ++index) {
      tiles[index] = walk.classes[index].tile(block.strips[index], tile(index));
      const cpu::KeySpan keys = tiles[index].keys;
      if (keys.empty()) continue;
      const auto row = [&](int key) { return tile(index) + key * kernels_.strip_rows; };
      std::fill(row(walk.needed.begin), row(keys.begin), 0);
      std::fill(row(keys.end), row(walk.needed.end), 0);
    }
    kernels_.products.sum_over_queries({.tiles = {tiles, tiles + block.count},
                                        .rows = rows_,
                                        .out = out,
                                        .keys = walk.needed,
                                        .width = width_},
                                       prefetch);
  }

 private:
  int64_t strip_bytes() const {
    return kernels_.products.packs_to->bytes(kernels_.strip_rows) * cpu::packed_pitch(width_);
  }

  const cpu::TileKernels<Real>& kernels_;
  int width_;
  Real* tiles_;
  cpu::Packed* rows_;
};

}  // namespace regard
