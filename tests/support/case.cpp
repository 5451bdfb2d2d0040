#include "support/case.h"

#include <cmath>
#include <thread>

#include "base/elements.h"
#include "base/errors.h"

namespace regard::test {
namespace {

std::optional<ConstView> view_of(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional<ConstView>(tensor->view()) : std::nullopt;
}

/// (B, H, Lq, Lk) with some axes of size 1. `next(query, key)` gives the elements.
Tensor random_per_score(Random& random, const Sizes& sizes, DType dtype,
                        const std::function<double(int64_t, int64_t)>& next) {
  const Dims full{sizes.batch, sizes.heads, sizes.query_len, sizes.key_len};
  Dims shape = full;
  for (int axis = 0; axis < 4; ++axis)
    shape[axis] = random.chance(axis == 3 ? 0.05 : 0.4) ? 1 : shape[axis];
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
  if (random.chance(0.3))
    call.mask = random_per_score(random, sizes, DType::boolean, random_pattern(random));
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

Sizes Case::sizes() const {
  return {.batch = std::max(q.shape()[0], k.shape()[0]),
          .heads = q.shape()[1],
          .kv_heads = k.shape()[1],
          .query_len = q.shape()[2],
          .key_len = k.shape()[2],
          .head_dim = q.shape()[3],
          .value_dim = v.shape()[3]};
}

AttentionOptions Case::options() const {
  AttentionOptions options{.scale = scale,
                           .causal = causal,
                           .window = window,
                           .key_lengths = view_of(key_lengths),
                           .mask = view_of(mask),
                           .bias = view_of(bias),
                           .softcap = softcap,
                           .alibi_slopes = view_of(alibi_slopes),
                           .sinks = view_of(sinks)};
  if (query_offset && query_offset->shape().size() == 0) {
    options.query_offset = static_cast<int64_t>(query_offset->at({}));
  } else if (query_offset) {
    options.query_offset = ConstView(query_offset->view());
  }
  return options;
}

Result Case::run(Executor* executor, Random* layout) const {
  const Sizes n = sizes();
  // 77 shows any element that is not written.
  Tensor out(q.dtype(), {n.batch, n.heads, n.query_len, n.value_dim}, 77);
  Tensor lse(sum_type(q.dtype()), {n.batch, n.heads, n.query_len}, 77);
  if (layout != nullptr) {
    out = out.scrambled(*layout);
    lse = lse.scrambled(*layout);
  }
  AttentionOptions all = options();
  all.lse = lse.view();
  all.executor = executor;
  attention(q, k, v, out, all);
  return {.out = out.values(), .lse = lse.values()};
}

Case Case::only(int64_t sequence) const {
  const auto cut = [&](Tensor& tensor, int batched_rank) {
    if (tensor.shape().size() == batched_rank && tensor.shape()[0] > 1)
      tensor = tensor.narrowed(0, sequence, 1);
  };
  Case one = *this;
  for (Tensor* tensor : {&one.q, &one.k, &one.v}) cut(*tensor, 4);
  for (const auto& [option, rank] : {std::pair{&one.query_offset, 1},
                                     {&one.key_lengths, 1},
                                     {&one.mask, 4},
                                     {&one.bias, 4},
                                     {&one.alibi_slopes, 2},
                                     {&one.sinks, 2}}) {
    if (*option) cut(**option, rank);
  }
  return one;
}

std::ostream& operator<<(std::ostream& stream, const Case& call) {
  const auto array = [&](const char* name, const std::optional<Tensor>& tensor) {
    if (tensor) stream << name << ' ' << tensor->dtype() << tensor->shape() << ' ';
  };
  const auto scalar = [&](const char* name, const auto& value) {
    if (value) stream << name << ' ' << *value << ' ';
  };
  array("q", call.q);
  array("k", call.k);
  array("v", call.v);
  array("query_offset", call.query_offset);
  array("key_lengths", call.key_lengths);
  array("mask", call.mask);
  array("bias", call.bias);
  array("alibi_slopes", call.alibi_slopes);
  array("sinks", call.sinks);
  scalar("scale", call.scale);
  scalar("left", call.window.left);
  scalar("right", call.window.right);
  scalar("softcap", call.softcap);
  return stream << (call.causal ? "causal" : "");
}

Case normal_inputs(Random& random, const Sizes& n, DType dtype) {
  const auto normal = [&] { return random.normal(); };
  return {.q = Tensor(dtype, {n.batch, n.heads, n.query_len, n.head_dim}, normal),
          .k = Tensor(dtype, {n.batch, n.kv_heads, n.key_len, n.head_dim}, normal),
          .v = Tensor(dtype, {n.batch, n.kv_heads, n.key_len, n.value_dim}, normal)};
}

Case uniform_inputs(const Sizes& n, DType dtype) {
  int64_t flat = 0;
  return {.q = Tensor(dtype, {n.batch, n.heads, n.query_len, n.head_dim}),
          .k = Tensor(dtype, {n.batch, n.kv_heads, n.key_len, n.head_dim}),
          .v = Tensor(dtype, {n.batch, n.kv_heads, n.key_len, n.value_dim},
                      [&] { return static_cast<double>(flat++ / n.value_dim % n.key_len + 1); })};
}

Case random_case(Random& random, int64_t longest) {
  Sizes sizes{.batch = random.between(1, 3), .kv_heads = random.between(1, 2)};
  sizes.heads = sizes.kv_heads * random.pick({1, 1, 2, 3, 5});
  sizes.query_len =
      random.between(1, random.chance(0.25) ? 6 : std::max<int64_t>(longest / sizes.heads, 8));
  sizes.key_len = random.chance(0.3) ? sizes.query_len : random.between(1, longest);
  sizes.head_dim = random.chance(0.5) ? random.pick({16, 32, 64}) : random.between(1, 70);
  sizes.value_dim = random.chance(0.6) ? sizes.head_dim : random.between(1, 70);

  const DType dtype = random.pick(
      {DType::float32, DType::float32, DType::bfloat16, DType::float16, DType::float64});
  Case call = normal_inputs(random, sizes, dtype);
  if (dtype == DType::float32 && random.chance(0.2)) {
    const DType narrow = random.pick({DType::bfloat16, DType::float16});
    for (Tensor* tensor : {&call.k, &call.v})
      *tensor = Tensor(narrow, tensor->shape(), tensor->values());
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

void Threads::run(int workers, Job job, void* context) {
  most_used_ = std::max(most_used_, workers);
  std::vector<std::jthread> threads;
  threads.reserve(workers);
  for (int worker = 0; worker < workers; ++worker) threads.emplace_back(job, context, worker);
}

testing::AssertionResult near(const Values& actual, const Values& expected, double tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, expected " << expected.size();
  }
  for (std::size_t index = 0; index < actual.size(); ++index) {
    const double value = actual[index];
    const double wanted = expected[index];
    if (value == wanted || std::abs(value - wanted) <= tolerance ||
        (std::isnan(value) && std::isnan(wanted)))
      continue;
    return testing::AssertionFailure()
           << "element " << index << " is " << value << ", expected " << wanted << ": off by "
           << value - wanted << ", allowed " << tolerance;
  }
  return testing::AssertionSuccess();
}

Values first_column(const Values& values, int64_t width) {
  Values column;
  for (std::size_t index = 0; index < values.size(); index += width)
    column.push_back(values[index]);
  return column;
}

}  // namespace regard::test
