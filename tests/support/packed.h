// A packed batch, made from dense calls on one sequence each.
#pragma once

#include <vector>

#include "support/case.h"

namespace regard::test {

/// Rows of (1, H, L, D) values, reordered as (L, H, D).
inline Values tokens_first(const Values& values, int64_t heads, int64_t length, int64_t width) {
  return Tensor(DType::float64, {heads, length, width}, values).transposed(0, 1).values();
}

inline void append(Values& all, const Values& more) {
  all.insert(all.end(), more.begin(), more.end());
}

struct Packed {
  Sizes sizes;
  DType dtype;
  std::vector<Case> sequences;  // They differ only in their inputs.

  explicit Packed(Random& random)
      : sizes{.kv_heads = random.between(1, 2)}, dtype(floating_types[random.between(0, 3)]) {
    sizes.heads = sizes.kv_heads * random.between(1, 3);
    sizes.value_dim = random.between(1, 20);
    Case shared = uniform_inputs({});
    shared.causal = random.chance(0.5);
    if (random.chance(0.3)) shared.window.left = random.between(0, 40);
    if (random.chance(0.3)) shared.softcap = 3;
    if (random.chance(0.3)) shared.query_offset = Tensor(DType::int64, {}, 0);
    if (random.chance(0.3))
      shared.alibi_slopes = Tensor(DType::float32, {sizes.heads}, [&] { return random.uniform(); });
    if (random.chance(0.3))
      shared.sinks = Tensor(DType::float32, {sizes.heads}, [&] { return random.normal(); });
    for (int64_t count = random.between(1, 6); count > 0; --count) {
      Sizes own = sizes;
      own.query_len = random.between(0, random.pick({1, 30, 150}));
      own.key_len = random.chance(0.5) ? own.query_len : random.between(0, random.pick({1, 150}));
      const Case inputs = normal_inputs(random, own, dtype);
      shared.q = inputs.q;
      shared.k = inputs.k;
      shared.v = inputs.v;
      sequences.push_back(shared);
    }
  }

  Tensor offsets(Tensor Case::* input) const {
    Values sums{0};
    for (const Case& one : sequences)
      sums.push_back(sums.back() + static_cast<double>((one.*input).shape()[2]));
    return {DType::int32, {std::ssize(sums)}, sums};
  }

  Tensor joined(Tensor Case::* input) const {
    Values all;
    for (const Case& one : sequences) append(all, (one.*input).transposed(1, 2).values());
    const Dims& shape = (sequences[0].*input).shape();
    return {dtype, {std::ssize(all) / shape[1] / shape[3], shape[1], shape[3]}, all};
  }
};

}  // namespace regard::test
