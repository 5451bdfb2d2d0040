// Calls drawn from a seed.
#include "base/elements.h"
#include "support/case.h"

namespace regard::test {
namespace {

/// (B, H, Lq, Lk) with some axes of size 1. `next(query, key)` gives the elements.
Tensor random_per_score(Random& random, const Sizes& sizes, DType dtype,
                        const std::function<double(int64_t, int64_t)>& next) {
  const Dims full{sizes.batch, sizes.heads, sizes.query_len, sizes.key_len};
  Dims shape = full;
  for (int axis = 0; axis < 4; ++axis) {
    shape[axis] = random.chance(axis == 3 ? 0.05 : 0.4) ? 1 : shape[axis];
  }
  int64_t flat = -1;
  const Tensor tensor = Tensor(dtype, shape, [&] {
                          ++flat;
                          return next(flat / shape[3] % shape[2], flat % shape[3]);
                        }).scrambled(random);
  return random.chance(0.3) ? tensor.expanded(full) : tensor;
}

/// Noise, a band or blocks, so that tiles come out partial, empty and full.
std::function<bool(int64_t, int64_t)> random_pattern(Random& random) {
  const int64_t width = random.between(1, 150);
  const double density = random.pick({0.02, 0.5, 0.98});
  switch (random.between(0, 2)) {
    case 0:
      return [&random, density](int64_t, int64_t) { return random.chance(density); };
    case 1:
      return [width](int64_t query, int64_t key) { return std::abs(query - key) < width; };
    default:
      return [width](int64_t query, int64_t key) { return (query / width + key / width) % 2 == 0; };
  }
}

void add_random_masks(Random& random, Case& call) {
  const Sizes sizes = call.sizes();
  if (random.chance(0.25)) {
    call.key_lengths = Tensor(random.pick({DType::int32, DType::int64}), {sizes.batch}, [&] {
      return static_cast<double>(random.between(0, sizes.key_len));
    });
  }
  if (random.chance(0.3)) {
    call.mask = random_per_score(random, sizes, DType::boolean, random_pattern(random));
  }
  if (random.chance(0.3)) {
    const auto visible = random.chance(0.5) ? random_pattern(random) : nullptr;
    const double size = random.chance(0.3) ? 0 : 1;
    call.bias = random_per_score(
        random, sizes, floating_types[random.between(0, 3)], [&](int64_t query, int64_t key) {
          const bool kept = !visible || visible(query, key);
          return kept ? size * rounded(random.normal(), DType::float32) : -infinity<double>;
        });
  }
}

void add_random_positions(Random& random, Case& call) {
  const Sizes sizes = call.sizes();
  call.causal = random.chance(0.4);
  if (random.chance(0.25)) call.window.left = random.between(0, 100);
  if (random.chance(0.15)) call.window.right = random.between(0, 100);
  if (call.key_lengths || random.chance(0.25)) {
    call.query_offset = Tensor(DType::int64, random.chance(0.5) ? Dims{sizes.batch} : Dims{}, [&] {
      return static_cast<double>(random.between(-20, sizes.key_len));
    });
  }
}

}  // namespace

Case random_case(Random& random, int64_t longest) {
  Sizes sizes{.batch = random.between(1, 3), .kv_heads = random.between(1, 2)};
  sizes.heads = sizes.kv_heads * random.pick({1, 1, 2, 3, 5});
  sizes.query_len =
      random.between(1, random.chance(0.25) ? 6 : std::max<int64_t>(longest / sizes.heads, 8));
  sizes.key_len = random.chance(0.3) ? sizes.query_len : random.between(1, longest);
  sizes.head_dim = random.chance(0.5) ? random.pick({16, 32, 64}) : random.between(1, 70);
  sizes.value_dim = random.chance(0.6) ? sizes.head_dim : random.between(1, 70);

  return random_case(random, sizes);
}

Case random_case(Random& random, const Sizes& sizes) {
  const DType dtype = random.pick(
      {DType::float32, DType::float32, DType::bfloat16, DType::float16, DType::float64});
  Case call = normal_inputs(random, sizes, dtype);
  if (dtype == DType::float32 && random.chance(0.2)) {
    const DType narrow = random.pick({DType::bfloat16, DType::float16});
    for (Tensor* tensor : {&call.k, &call.v}) {
      *tensor = Tensor(narrow, tensor->shape(), tensor->values());
    }
  }
  if (random.chance(0.1)) {
    for (Tensor* tensor : {&call.k, &call.v}) *tensor = tensor->narrowed(0, 0, 1);
  } else if (random.chance(0.1)) {
    call.q = call.q.narrowed(0, 0, 1);
  }
  for (Tensor* tensor : {&call.q, &call.k, &call.v}) {
    if (random.chance(0.5)) *tensor = tensor->scrambled(random);
  }

  if (random.chance(0.25)) call.scale = random.pick({0.0, -0.3, 0.05, 0.5});
  if (random.chance(0.2)) call.softcap = random.pick({0.5, 5.0, 50.0});
  const auto per_head = [&](const std::function<double()>& next) {
    return Tensor(DType::float32,
                  random.chance(0.5) ? Dims{sizes.heads} : Dims{sizes.batch, sizes.heads}, next);
  };
  if (random.chance(0.2)) call.alibi_slopes = per_head([&] { return random.uniform() / 4; });
  if (random.chance(0.2)) call.sinks = per_head([&] { return 2 * random.normal(); });
  add_random_masks(random, call);
  add_random_positions(random, call);
  return call;
}

Case random_training_case(Random& random, int64_t longest) {
  const bool additive = random.chance(0.2);
  Case call = random_case(random, additive ? longest / 2 : longest);
  const Sizes n = call.sizes();
  if (additive) {
    call.scale.reset();
    call.w =
        Tensor(call.q.dtype(), random.chance(0.5) ? Dims{n.head_dim} : Dims{n.heads, n.head_dim},
               [&] { return random.normal() / 4; })
            .scrambled(random);
  }
  if (random.chance(0.3)) call.dropout = random.pick({0.1, 0.5});
  call.seed = random.between(0, int64_t{1} << 62);
  call.add_normal_gradients(random);
  if (random.chance(0.5)) call.d_out = call.d_out->scrambled(random);
  if (random.chance(0.3)) {
    call.d_lse = Tensor(sum_type(call.q.dtype()), {n.batch, n.heads, n.query_len}, [&] {
                   return random.normal();
                 }).scrambled(random);
  }
  return call;
}

}  // namespace regard::test
