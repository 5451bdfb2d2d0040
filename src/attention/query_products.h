// A sum over a block's queries: dV = Pᵀ·dO, or dK = dSᵀ·Q.
#pragma once

#include <algorithm>

#include "attention/classifier.h"
#include "attention/plan.h"
#include "base/scratch.h"
#include "cpu/target.h"

namespace regard {

/// The strips' tiles are gathered side by side, so that one product sums over all the block's
/// queries and its registers are stored once.
template <class Real>
class QueryProduct {
 public:
  QueryProduct(const cpu::Kernels<Real>& kernels, int strips, int width, Arena& arena)
      : products_(kernels.products),
        width_(width),
        strip_steps_(kernels.strip_rows / products_.steps_per_element),
        wide_pitch_(cpu::packed_pitch(strips * strip_steps_)),
        wide_(arena.take<Real>(cpu::tile_keys * wide_pitch_)),
        rows_(arena.take<Real>(strips * strip_size())) {}

  void set_rows(int index, const cpu::RowList<const std::byte>& rows, bool finite_only) const {
    products_.pack_rows(rows, {.begin = 0, .end = rows.count}, finite_only,
                        rows_ + index * strip_size());
  }

  void set_tile(int index, const cpu::Tile<Real>& tile) const {
    products_.spread(tile, wide_ + index * strip_steps_, wide_pitch_);
  }

  /// Writes the packed rows `needed` of `out`.
  void multiply(const Block& block, const TileClass* classes, cpu::KeySpan needed, Real* out,
                cpu::FetchQueue& fetch) const {
    // On a causal diagonal, later keys are seen by fewer strips. So the keys are cut wherever a
    // strip's span begins or ends, and each piece sums over only the strips that it needs.
    for (int begin = needed.begin; begin < needed.end;) {
      cpu::KeySpan piece{.begin = begin, .end = needed.end};
      int first = block.count;
      int last = -1;
      for (int index = 0; index < block.count; ++index) {
        const cpu::KeySpan keys = classes[index].keys;
        if (keys.empty() || keys.end <= begin) continue;
        piece.end = std::min(piece.end, keys.begin > begin ? keys.begin : keys.end);
        if (keys.begin > begin) continue;
        first = std::min(first, index);
        last = index;
      }
      multiply_piece(block, classes, piece, first, last, out, fetch);
      begin = piece.end;
    }
  }

 private:
  int64_t strip_size() const { return int64_t{strip_steps_} * cpu::packed_pitch(width_); }

  void multiply_piece(const Block& block, const TileClass* classes, cpu::KeySpan piece, int first,
                      int last, Real* out, cpu::FetchQueue& fetch) const {
    if (last < first) {
      std::fill_n(out + piece.begin * cpu::packed_pitch(width_),
                  piece.size() * cpu::packed_pitch(width_), 0);
      return;
    }
    for (int index = first + 1; index < last; ++index) {
      if (classes[index].keys.begin <= piece.begin && piece.begin < classes[index].keys.end) {
        continue;
      }
      for (int key = piece.begin; key < piece.end; ++key) {
        std::fill_n(wide_ + key * wide_pitch_ + index * strip_steps_, strip_steps_, 0);
      }
    }
    const auto last_steps =
        static_cast<int>(ceil_div(block.strips[last].rows, products_.steps_per_element));
    products_.sum_over_queries({.wide = wide_ + first * strip_steps_,
                                .wide_pitch = wide_pitch_,
                                .rows = rows_ + first * strip_size(),
                                .out = out,
                                .keys = piece,
                                .steps = (last - first) * strip_steps_ + last_steps,
                                .width = width_},
                               fetch);
  }

  const cpu::Products<Real>& products_;
  int width_;
  int strip_steps_;
  int wide_pitch_;
  Real* wide_;
  Real* rows_;
};

}  // namespace regard
