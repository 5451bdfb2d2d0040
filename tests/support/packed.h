// A packed batch, made from dense calls on one sequence each.
#pragma once

#include <vector>

#include "support/case.h"

namespace regard::test {

/// Rows of (1, H, L, D) values, reordered as (L, H, D).
inline Values tokens_first(const Values& values, int64_t heads, int64_t length, int64_t width) {
  return Tensor(DType::float64, {heads, length, width}, values).transposed(0, 1).values();
}

struct Packed {
  Sizes sizes;
  DType dtype;
  std::vector<Case> sequences;  // They differ only in their inputs.

  /// With a `head_dim` of 16, values have that size too: whole vectors on every target.
  explicit Packed(Random& random, int64_t head_dim = 8, std::optional<DType> type = {})
      : sizes{.kv_heads = random.between(1, 2), .head_dim = head_dim},
        dtype(type ? *type : floating_types[random.between(0, 3)]) {
    sizes.heads = sizes.kv_heads * random.between(1, 3);
    if (head_dim != 16) sizes.value_dim = random.between(1, 20);
    Case shared = uniform_inputs({});
    shared.causal = random.chance(0.5);
    if (random.chance(0.3)) shared.window.left = random.between(0, 40);
    if (random.chance(0.3)) shared.softcap = 3;
    if (random.chance(0.3)) shared.query_offset = Tensor(DType::int64, {}, 0);
    if (random.chance(0.3)) {
      shared.alibi_slopes = Tensor(DType::float32, {sizes.heads}, [&] { return random.uniform(); });
    }
    if (random.chance(0.3)) {
      shared.sinks = Tensor(DType::float32, {sizes.heads}, [&] { return random.normal(); });
    }
    for (int64_t count = random.between(1, 6); count > 0; --count) {
      Sizes own = sizes;
      own.query_len = random.between(0, random.pick({1, 30, 150}));
      own.key_len = random.chance(0.5) ? own.query_len : random.between(0, random.pick({1, 150}));
      const Case inputs = normal_inputs(random, own, dtype);
      shared.q = inputs.q;
      shared.k = inputs.k;
      shared.v = inputs.v;
      shared.add_normal_gradients(random);
      sequences.push_back(shared);
    }
  }

  Tensor offsets(Tensor Case::* input) const {
    Values sums{0};
    for (const Case& one : sequences) {
      sums.push_back(sums.back() + static_cast<double>((one.*input).shape()[2]));
    }
    return {DType::int32, {std::ssize(sums)}, sums};
  }

  /// `input` picks one of a Case's tensors.
  template <class Pick>
  Tensor joined(const Pick& input) const {
    Values all;
    for (const Case& one : sequences) {
      for (const double value : std::invoke(input, one).transposed(1, 2).values()) {
        all.push_back(value);
      }
    }
    const Dims shape = std::invoke(input, sequences[0]).shape();
    return {dtype, {std::ssize(all) / shape[1] / shape[3], shape[1], shape[3]}, all};
  }
};

}  // namespace regard::test
