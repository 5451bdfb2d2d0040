// What the backward pass has beside its Problem.
#pragma once

#include <optional>

#include "attention/problem.h"

namespace regard {

/// The tangents of a problem's inputs, and those of its results that follow.
struct Direction {
  Problem inputs;
  Input out, lse;
};

struct Differentials {
  Input out, state, d_out, d_lse;
  Output d_q, d_k, d_v;
  /// Sums over the axes that broadcast. The last two are shaped (..., H, 1, columns).
  std::optional<View> d_bias, d_sinks, d_alibi_slopes, d_w, d_relative_bias;
  /// With one, the gradients' tangents along it are computed in their place.
  const Direction* direction = nullptr;
};

struct SequenceDifferentials {
  SequenceDifferentials(const Problem& problem, const Differentials& all, const Sequence& sequence)
      : out(all.out.slice(sequence.index, problem.batch, sequence.first_query)),
        state(all.state.slice(sequence.index, problem.batch, sequence.first_query)),
        d_out(all.d_out.slice(sequence.index, problem.batch, sequence.first_query)),
        d_lse(all.d_lse.slice(sequence.index, problem.batch, sequence.first_query)),
        d_q(all.d_q.slice(sequence.index, problem.batch, sequence.first_query)),
        d_k(all.d_k.slice(sequence.index, problem.batch, sequence.first_key)),
        d_v(all.d_v.slice(sequence.index, problem.batch, sequence.first_key)) {}

  InputSlice out, state, d_out, d_lse;
  OutputSlice d_q, d_k, d_v;
};

}  // namespace regard
