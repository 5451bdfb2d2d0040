// The running softmax and weighted sums of one strip in the forward pass.
#pragma once

#include <algorithm>

#include "attention/scorer.h"
#include "attention/softmax_state.h"

namespace regard {

/// Sums have three levels, so that no rounding error builds up over more than about a hundred
/// terms below 200,000 keys: the keys of a tile, the tiles of a chunk, and the chunks. Chunks start
/// at fixed keys, so the bits do not depend on which tiles were skipped.
template <class Real>
class RowSums {
 public:
  static constexpr int64_t chunk_keys = 2048;

  RowSums() = default;
  RowSums(int width, int lanes, bool several_chunks, Arena& arena)
      : width_(width),
        lanes_(lanes),
        softmax_{arena.take<Real>(lanes), arena.take<Real>(lanes), arena.take<Real>(lanes)},
        earlier_states_(arena.take<SoftmaxState<Real>>(lanes)),
        current_(arena.take<Real>(strip_size(width, lanes))),
        earlier_(arena.take<Real>(several_chunks ? strip_size(width, lanes) : 0)) {}

  void clear() {
    chunk_ = -1;
    has_earlier_ = false;
    has_sinks_ = false;
    std::fill_n(softmax_.max, lanes_, -infinity<Real>);
    std::fill_n(softmax_.sum, lanes_, 0);
    std::fill_n(earlier_states_, lanes_, SoftmaxState<Real>{});
  }

  /// A sink is an earlier key whose value is 0.
  void add_sink(int lane, Real logit) {
    earlier_states_[lane] = SoftmaxState<Real>::of_one(logit);
    softmax_.max[lane] = logit;
    has_sinks_ = true;
  }

  /// Call before each tile. Returns what the tile's product should multiply `current()` by: null if
  /// that holds nothing yet.
  const Real* begin_tile(int64_t first_key) {
    if (first_key / chunk_keys == chunk_) return softmax_.rescale;
    if (chunk_ >= 0) close_chunk();
    chunk_ = first_key / chunk_keys;
    return nullptr;
  }

  const cpu::Softmax<Real>& softmax() const { return softmax_; }
  Real* current() const { return current_; }

  /// Call after the last tile. Returns the weighted sums, not yet divided by `state(lane).sum`.
  const Real* finish() {
    if (chunk_ < 0) std::fill_n(current_, width_ * lanes_, 0);
    if (has_earlier_) {
      close_chunk();
    } else if (has_sinks_) {
      close_states();
    }
    for (int lane = 0; (has_earlier_ || has_sinks_) && lane < lanes_; ++lane) {
      softmax_.sum[lane] = earlier_states_[lane].sum;
    }
    return has_earlier_ ? earlier_ : current_;
  }

  SoftmaxState<Real> state(int lane) const {
    return {.max = softmax_.max[lane], .sum = softmax_.sum[lane]};
  }

 private:
  /// Leaves in `rescale` what the earlier chunks' sums must be multiplied by.
  void close_states() {
    for (int lane = 0; lane < lanes_; ++lane) {
      SoftmaxState<Real>& state = earlier_states_[lane];
      const Real factor = state.sum == 0 ? 0 : std::exp(state.max - softmax_.max[lane]);
      state = {.max = softmax_.max[lane], .sum = state.sum * factor + softmax_.sum[lane]};
      softmax_.rescale[lane] = factor;
      softmax_.sum[lane] = 0;
    }
  }

  void close_chunk() {
    close_states();
    if (!has_earlier_) std::fill_n(earlier_, width_ * lanes_, 0);
    has_earlier_ = true;
    for (int at = 0; at < width_ * lanes_; at += lanes_) {
      for (int lane = 0; lane < lanes_; ++lane) {
        earlier_[at + lane] = earlier_[at + lane] * softmax_.rescale[lane] + current_[at + lane];
      }
    }
  }

  int width_ = 0;
  int lanes_ = 0;
  cpu::Softmax<Real> softmax_{};  // Its maximum is of all keys so far; its sum is this chunk's.
  SoftmaxState<Real>* earlier_states_ = nullptr;
  Real* current_ = nullptr;
  Real* earlier_ = nullptr;
  int64_t chunk_ = -1;
  bool has_earlier_ = false;
  bool has_sinks_ = false;
};

}  // namespace regard
