// One block's part of the gradient of `relative_bias`.
#pragma once

#include "attention/backward/broadcast_sum.h"
#include "attention/tile/scorer.h"

namespace regard {

class RelativeSums {
 public:
  RelativeSums(const Problem& problem, const BroadcastSum& total, Arena& arena)
      : problem_(problem),
        term_(std::get<RelativeBias>(problem.terms)),
        total_(total),
        width_(std::min(2 * term_.radius() + 1, problem.query_len + problem.key_len)),
        sums_(arena.take<double>(total ? problem.group() * width_ : 0)) {}

  void begin(const QueryBlock& block) {
    const Sequence& sequence = block.sequence;
    first_ = term_.entry(0, block.strips[block.count - 1].last_query + sequence.query_offset);
    count_ =
        term_.entry(sequence.key_len - 1, block.strips[0].first_query + sequence.query_offset) + 1 -
        first_;
    for (int64_t member = 0; member < problem_.group(); ++member)
      std::fill_n(sums_ + member * width_, count_, 0);
  }

  template <class Real>
  void add(const cpu::Kernels<Real>& kernels, const TilePlace& place,
           const cpu::ScoreTile<Real>& d_scores) {
    const int64_t first_head = place.strip.kv_head * place.strip.group;
    term_.differentiate(kernels, place, d_scores, [&](int64_t head, int64_t entry, Real gradient) {
      sums_[(head - first_head) * width_ + entry - first_] += gradient;
    });
  }

  /// It must be the block's turn.
  void finish(const QueryBlock& block) const {
    const OutputSlice total = total_.sums().slice(block.sequence.index, problem_.batch);
    for (int64_t member = 0; member < problem_.group(); ++member) {
      BroadcastSum::add(total, total.at(block.kv_head() * problem_.group() + member, 0, first_),
                        sums_ + member * width_, count_);
    }
  }

 private:
  const Problem& problem_;
  const RelativeBias& term_;
  const BroadcastSum& total_;
  int64_t width_;
  double* sums_;  // For each head of the group, the entries that the block can reach.
  int64_t first_ = 0;
  int64_t count_ = 0;
};

}  // namespace regard
