// Which tiles a strip may leave out of its weighted sums, under a tolerance.
//
// Every tile is scored and joins the denominator, so its weight is known exactly. It is skipped
// while the weight dropped so far is at most ε · Z · (tiles seen / tiles in reach), where Z is a
// lower bound on the row's whole denominator. Where chunks of keys may go to different workers,
// each keeps its own account, and their shares add up to at most ε. So the result does not depend
// on the threads.
#pragma once

#include "attention/problem.h"

namespace regard {

template <class Real>
class Skipper {
 public:
  /// The softmax of a strip's likeliest keys, which goes before all its tiles.
  cpu::Softmax<Real> begin_seed() {
    std::ranges::fill(seed_max_, -infinity<Real>);
    std::ranges::fill(seed_sum_, 0);
    return {.max = seed_max_, .sum = seed_sum_, .rescale = unused_};
  }

  void begin(double tolerance, int rows, int64_t tiles, bool chunks_apart, SkipReport& report) {
    report_ = &report;
    // The margin is for the rounding of the sums.
    share_ =
        static_cast<Real>(0.999 * tolerance / static_cast<double>(std::max<int64_t>(tiles, 1)));
    rows_ = rows;
    tiles_ = tiles;
    chunks_apart_ = chunks_apart;
    seen_ = 0;
    skipped_last_ = false;
  }

  /// A chunk's softmax starts at the largest score that is known, so a light tile rescales nothing.
  void begin_tile(cpu::Softmax<Real>& softmax, bool starts_chunk) {
    softmax.added = tile_weight_;
    if (!starts_chunk) return;
    if (seen_ == 0 || chunks_apart_) {
      end();
      std::copy_n(seed_max_, rows_, max_);
      std::copy_n(seed_sum_, rows_, floor_);
      std::fill_n(total_, rows_, 0);
      std::fill_n(dropped_, rows_, 0);
    }
    std::copy_n(max_, rows_, softmax.max);
  }

  /// Call after each tile's softmax.
  bool skips(const cpu::Softmax<Real>& softmax) {
    const Real allowed = share_ * static_cast<Real>(++seen_);
    int kept = 0;
    for (int row = 0; row < rows_; ++row) {
      const Real rescale = softmax.rescale[row];
      const bool rescales = max_[row] != softmax.max[row];
      max_[row] = softmax.max[row];
      floor_[row] *= rescale;
      dropped_[row] *= rescale;
      total_[row] = total_[row] * rescale + tile_weight_[row];
      const Real whole = floor_[row] > total_[row] ? floor_[row] : total_[row];
      kept |= rescales | !(dropped_[row] + tile_weight_[row] <= allowed * whole);  // NaN is kept.
    }
    ++report_->tiles;
    skipped_last_ = kept == 0;
    if (!skipped_last_) return false;
    ++report_->skipped;
    for (int row = 0; row < rows_; ++row) dropped_[row] += tile_weight_[row];
    return true;
  }

  bool skipped_last() const { return skipped_last_; }

  /// Closes the account. What one chunk dropped counts as if all had dropped as much.
  void end() {
    const double scale =
        chunks_apart_ ? static_cast<double>(tiles_) / static_cast<double>(seen_) : 1;
    for (int row = 0; seen_ > 0 && row < rows_; ++row) {
      if (!(dropped_[row] > 0)) continue;
      report_->bound =
          std::max(report_->bound, scale * dropped_[row] / std::max(floor_[row], total_[row]));
    }
    seen_ = 0;
  }

 private:
  using Lanes = Real[cpu::max_strip_rows];

  Lanes seed_max_;
  Lanes seed_sum_;
  Lanes unused_;
  Lanes max_;  // The sums below count from this.
  Lanes tile_weight_;
  Lanes floor_;  // Z is the larger of the seed's sum,
  Lanes total_;  // and that of the tiles seen.
  Lanes dropped_;
  SkipReport* report_;
  Real share_;  // ε / tiles in reach
  int rows_;
  int64_t tiles_;
  int64_t seen_;
  bool chunks_apart_;
  bool skipped_last_;
};

}  // namespace regard
