// The running softmax and weighted sums of one strip in the forward pass.
#pragma once

#include <algorithm>

#include "attention/problem.h"
#include "attention/softmax_state.h"
#include "base/scratch.h"

namespace regard {

/// A strip's result over some of the keys. The weighted sums are packed rows, not yet divided by
/// `sum`.
template <class Real>
struct Partial {
  Real* max;
  Real* sum;
  Real* weighted;

  static Partial take(int rows, int width, Arena& arena) {
    return {arena.take<Real>(cpu::max_strip_rows), arena.take<Real>(cpu::max_strip_rows),
            arena.take<Real>(int64_t{rows} * cpu::packed_pitch(width))};
  }

  SoftmaxState<Real> state(int row) const { return {.max = max[row], .sum = sum[row]}; }
};

/// Sums have three levels, so that no rounding error builds up over more than about a hundred
/// terms below 200,000 keys: the keys of a tile, the tiles of a chunk, and the chunks. Each chunk
/// has a softmax of its own, and they are merged in order. So the bits are the same whether one
/// worker takes all chunks or each goes to another.
template <class Real>
class RowSums {
 public:
  RowSums() = default;
  RowSums(int most_rows, int width, bool several_chunks, Arena& arena)
      : chunk_(Partial<Real>::take(most_rows, width, arena)),
        total_(Partial<Real>::take(several_chunks ? most_rows : 0, width, arena)),
        rescale_(arena.take<Real>(most_rows)),
        width_(width) {}

  void clear(int rows) {
    rows_ = rows;
    chunk_index_ = none;
    has_total_ = false;
  }

  bool empty() const { return chunk_index_ == none && !has_total_; }

  /// Call before each tile. Returns what the tile's product should multiply `weighted()` by: null
  /// if that holds nothing yet.
  const Real* begin_tile(int64_t chunk_index) {
    if (chunk_index == chunk_index_) return rescale_;
    if (chunk_index_ != none) add(chunk_);
    chunk_index_ = chunk_index;
    clear_softmax();
    return nullptr;
  }

  cpu::Softmax<Real> softmax() const { return {chunk_.max, chunk_.sum, rescale_}; }
  Real* weighted(int row = 0) const { return chunk_.weighted + row * pitch(); }
  void clear_weighted() const { std::fill_n(chunk_.weighted, rows_ * pitch(), 0); }

  void copy(const Partial<Real>& from, const Partial<Real>& to) const {
    std::copy_n(from.max, rows_, to.max);
    std::copy_n(from.sum, rows_, to.sum);
    std::copy_n(from.weighted, rows_ * pitch(), to.weighted);
  }

  /// Merges in a chunk that follows all those added so far.
  void add(const Partial<Real>& part) {
    if (!std::exchange(has_total_, true)) return copy(part, total_);
    for (int row = 0; row < rows_; ++row) {
      SoftmaxState<Real> state = total_.state(row);
      const auto [own, other] = state.merge(part.state(row));
      total_.max[row] = state.max;
      total_.sum[row] = state.sum;
      Real* sums = total_.weighted + row * pitch();
      const Real* more = part.weighted + row * pitch();
      for (int column = 0; column < width_; ++column)
        sums[column] = sums[column] * own + more[column] * other;
    }
  }

  /// Call after the last tile.
  const Partial<Real>& finish() {
    if (empty()) {
      clear_softmax();
      clear_weighted();
    }
    if (!has_total_) return chunk_;
    if (chunk_index_ != none) add(chunk_);
    return total_;
  }

 private:
  static constexpr int64_t none = -1;

  int64_t pitch() const { return cpu::packed_pitch(width_); }

  void clear_softmax() {
    for (int row = 0; row < rows_; row += cpu::max_lanes) {
      std::fill_n(chunk_.max + row, cpu::max_lanes, -infinity<Real>);
      std::fill_n(chunk_.sum + row, cpu::max_lanes, 0);
    }
  }

  Partial<Real> chunk_{};
  Partial<Real> total_{};
  Real* rescale_ = nullptr;
  int width_ = 0;
  int rows_ = 0;
  int64_t chunk_index_ = none;
  bool has_total_ = false;
};

}  // namespace regard
