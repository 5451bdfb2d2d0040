// Loops that measure the hardware's limits, for the benchmark to compare the kernels with.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

template <class Isa, class Step>
double exercise(int64_t rounds) {
  // Values that the compiler cannot know, so that it keeps every chain.
  volatile Real<Isa> opaque = 0;
  const Vec<Isa> a = Isa::broadcast(opaque);
  Vec<Isa> sums[Isa::accumulators];
  REGARD_UNROLL
  for (Vec<Isa>& sum : sums) sum = Isa::broadcast(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    REGARD_UNROLL
    for (int i = 0; i < Isa::accumulators; ++i) sums[i] = Step::apply(sums[i], a, sums[i]);
  }
  REGARD_UNROLL
  for (int i = 0; i < Isa::accumulators; ++i) opaque = opaque + sums[i][0];
  return 2.0 * Step::products * Isa::lanes * Isa::accumulators * static_cast<double>(rounds);
}

template <class Isa>
Real<Isa> read_through(const Real<Isa>* values, int64_t count) {
  // Several streams at once keep more of the hardware's prefetchers busy than one does.
  constexpr int streams = 4;
  const int64_t length = count / streams;
  Vec<Isa> sums[streams][2] = {};
  for (int64_t index = 0; index < length; index += 2 * Isa::lanes) {
    REGARD_UNROLL
    for (int stream = 0; stream < streams; ++stream) {
      REGARD_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Real<Isa>* address = values + stream * length + index + half * Isa::lanes;
        if constexpr (prefetches_each_vector<Isa>) {
          prefetch_to_l2<Isa>(reinterpret_cast<std::uintptr_t>(address) +
                              steps_ahead * sizeof(Vec<Isa>));
        }
        sums[stream][half] += load<Isa>(address);
      }
    }
  }
  Vec<Isa> total{};
  REGARD_UNROLL
  for (const auto& pair : sums) total += pair[0] + pair[1];
  return sum_lanes<Isa>(total);
}

}  // namespace regard::cpu
