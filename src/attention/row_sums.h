// The running softmax and weighted sums of one strip in the forward pass.
#pragma once

#include <algorithm>

#include "attention/problem.h"
#include "attention/softmax_state.h"
#include "base/scratch.h"

namespace regard {

/// A strip's result over some of the keys. The weighted sums are not yet divided by `sum`.
template <class Real>
struct Partial {
  Real* max;
  Real* sum;
  Real* weighted;

  static Partial take(int lanes, int64_t size, Arena& arena) {
    return {arena.take<Real>(lanes), arena.take<Real>(lanes), arena.take<Real>(size)};
  }

  SoftmaxState<Real> state(int row) const { return {.max = max[row], .sum = sum[row]}; }
};

/// How a strip's weighted sums are laid out: by rows for decoding, and otherwise as a strip.
class SumLayout {
 public:
  SumLayout() = default;
  SumLayout(bool by_rows, int rows, int width, int strip_rows)
      : by_rows_(by_rows),
        rows_(by_rows ? rows : strip_rows),
        width_(width),
        pitch_(by_rows ? cpu::packed_pitch(width) : strip_rows) {}

  int rows() const { return rows_; }
  int size() const { return (by_rows_ ? rows_ : width_) * pitch_; }
  int at(int row, int column) const {
    return by_rows_ ? row * pitch_ + column : column * pitch_ + row;
  }

  /// Calls `visit(index, row)` for each sum, in the order of memory.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const SumLayout own = *this;
    if (own.by_rows_) {
      for (int row = 0; row < own.rows_; ++row) {
        for (int column = 0; column < own.width_; ++column) visit(row * own.pitch_ + column, row);
      }
    } else {
      for (int column = 0; column < own.width_; ++column) {
        for (int row = 0; row < own.rows_; ++row) visit(column * own.pitch_ + row, row);
      }
    }
  }

  template <class Real>
  void copy(const Partial<Real>& from, const Partial<Real>& to) const {
    std::copy_n(from.max, rows_, to.max);
    std::copy_n(from.sum, rows_, to.sum);
    std::copy_n(from.weighted, size(), to.weighted);
  }

 private:
  bool by_rows_ = false;
  int rows_ = 0;
  int width_ = 0;
  int pitch_ = 0;
};

/// Sums have three levels, so that no rounding error builds up over more than about a hundred
/// terms below 200,000 keys: the keys of a tile, the tiles of a chunk, and the chunks. Each chunk
/// has a softmax of its own, and they are merged in order. So the bits are the same whether one
/// worker takes all chunks or each goes to another.
template <class Real>
class RowSums {
 public:
  RowSums() = default;
  RowSums(int lanes, int64_t size, bool several_chunks, Arena& arena)
      : chunk_(Partial<Real>::take(lanes, size, arena)),
        total_(Partial<Real>::take(lanes, several_chunks ? size : 0, arena)),
        rescale_(arena.take<Real>(lanes)) {}

  void clear(const SumLayout& layout) {
    layout_ = layout;
    chunk_index_ = none;
    has_total_ = false;
  }

  const SumLayout& layout() const { return layout_; }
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
  Real* weighted() const { return chunk_.weighted; }

  /// Merges in a chunk that follows all those added so far.
  void add(const Partial<Real>& part) {
    if (!std::exchange(has_total_, true)) return layout_.copy(part, total_);
    Real own[cpu::max_strip_rows];
    Real other[cpu::max_strip_rows];
    for (int row = 0; row < layout_.rows(); ++row) {
      const Real top = std::fmax(total_.max[row], part.max[row]);
      own[row] = total_.state(row).factor_to(top);
      other[row] = part.state(row).factor_to(top);
      total_.max[row] = top;
      total_.sum[row] = total_.sum[row] * own[row] + part.sum[row] * other[row];
    }
    layout_.for_each([&, sums = total_.weighted, more = part.weighted](int index, int row) {
      sums[index] = sums[index] * own[row] + more[index] * other[row];
    });
  }

  /// Call after the last tile.
  const Partial<Real>& finish() {
    if (empty()) {
      clear_softmax();
      std::fill_n(chunk_.weighted, layout_.size(), 0);
    }
    if (!has_total_) return chunk_;
    if (chunk_index_ != none) add(chunk_);
    return total_;
  }

 private:
  static constexpr int64_t none = -1;

  void clear_softmax() {
    std::fill_n(chunk_.max, layout_.rows(), -infinity<Real>);
    std::fill_n(chunk_.sum, layout_.rows(), 0);
  }

  Partial<Real> chunk_{};
  Partial<Real> total_{};
  Real* rescale_ = nullptr;
  SumLayout layout_;
  int64_t chunk_index_ = none;
  bool has_total_ = false;
};

}  // namespace regard
