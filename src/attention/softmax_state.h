#pragma once

#include <cmath>
#include <utility>

#include "attention/operand.h"

namespace regard {

/// A row's softmax so far. The two are kept apart because a log-sum-exp near the largest float
/// rounds the sum away.
template <class Real>
struct SoftmaxState {
  Real max = -infinity<Real>;  // The largest score.
  Real sum = 0;                // The sum of exp(score - max).

  static SoftmaxState of_one(Real score) {
    return {.max = score, .sum = score == -infinity<Real> ? Real{0} : Real{1}};
  }

  static SoftmaxState read_from(const std::byte* address, int64_t stride) {
    return {.max = read<Real>(address), .sum = read<Real>(address + stride)};
  }

  void write_to(std::byte* address, int64_t stride) const {
    write(address, max);
    write(address + stride, sum);
  }

  Real lse() const { return max + std::log(sum); }

  /// What turns weighted sums into means. A row that saw no key stays 0.
  Real normaliser() const { return 1 / (sum == 0 ? infinity<Real> : sum); }

  /// What to multiply this part's sums by, to count them from the maximum of a state that includes
  /// it.
  Real factor_to(Real top) const { return sum == 0 ? 0 : std::exp(max - top); }
  Real share_of(Real top) const { return sum * factor_to(top); }

  /// Returns what to multiply the weighted sums of this part and of the other by.
  std::pair<Real, Real> merge(const SoftmaxState& other) {
    const Real top = std::fmax(max, other.max);
    const std::pair factors(factor_to(top), other.factor_to(top));
    *this = {.max = top, .sum = sum * factors.first + other.sum * factors.second};
    return factors;
  }
};

/// Writes whichever of `lse` and `state` the caller asked for.
template <class Real>
void write_row_state(const SoftmaxState<Real>& row, const OutputSlice& lse,
                     const OutputSlice& state, int64_t head, int64_t query) {
  if (lse) write(lse.at(head, query), row.lse());
  if (state) row.write_to(state.at(head, query), state.column_stride);
}

}  // namespace regard
