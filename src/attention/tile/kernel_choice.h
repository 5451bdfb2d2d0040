// Which of this CPU's kernels a call runs.
#pragma once

#include <algorithm>

#include "attention/problem.h"
#include "cpu/path.h"

namespace regard {

/// Puts in the integer products that suit the call. The plan decides which sequences get the
/// strips'.
inline void allow_int8(const Problem& problem, cpu::TileKernels<float>& kernels) {
  const auto& int8 =
      cpu::active_path().find<cpu::Int8Kernels<float>>(formats::int8, formats::int8).product;
  const auto [narrower, wider] = std::minmax(problem.head_dim, problem.value_dim);
  if (int8.strips.score != nullptr && narrower >= cpu::narrowest_int8_head &&
      wider <= cpu::widest_int8_head) {
    kernels.int8 = &int8;
  }
  const auto& [channels, pack_queries, score, accumulate] = int8.decode;
  if (score != nullptr && !problem.invariant && problem.k.first().dtype == DType::int8 &&
      narrower % channels == 0 && wider % channels == 0 &&
      problem.pages->page_size() % cpu::segment_keys == 0) {
    kernels.decode.pack_queries = pack_queries;
    kernels.decode.score = score;
    kernels.decode.accumulate = accumulate;
  }
}

template <class Real>
cpu::TileKernels<Real> kernels_for(const Problem& problem) {
  // Additive scores are computed on Real, and the backward pass's other products follow them.
  const Format& queries = problem.w ? real_format<Real> : format_of(problem.q.first().dtype);
  auto kernels = cpu::tile_kernels<Real>(queries, format_of(problem.k.first().dtype));
  if (problem.invariant) kernels.decode = kernels.invariant_decode;
  if constexpr (std::is_same_v<Real, float>) {
    if (problem.precision == Precision::int8 && !problem.w) allow_int8(problem, kernels);
  }
  return kernels;
}

}  // namespace regard
