#include "support/case.h"

#include <cmath>
#include <thread>

#include "attention/accelerator.h"
#include "base/elements.h"
#include "base/errors.h"
#include "regard/backward.h"

namespace regard::test {
namespace {

std::optional<ConstView> view_of(const std::optional<Tensor>& tensor, int device) {
  return tensor ? std::optional<ConstView>(tensor->view().on(device)) : std::nullopt;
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

AttentionOptions Case::options(int device) const {
  AttentionOptions options{.scale = scale,
                           .causal = causal,
                           .window = window,
                           .key_lengths = view_of(key_lengths, device),
                           .mask = view_of(mask, device),
                           .blocks = blocks,
                           .bias = view_of(bias, device),
                           .softcap = softcap,
                           .alibi_slopes = view_of(alibi_slopes, device),
                           .relative_bias = view_of(relative_bias, device),
                           .sinks = view_of(sinks, device),
                           .dropout = dropout,
                           .seed = seed,
                           .tolerance = tolerance,
                           .precision = precision,
                           .report = report};
  if (query_offset && query_offset->shape().size() == 0) {
    options.query_offset = static_cast<int64_t>(query_offset->at({}));
  } else if (query_offset) {
    options.query_offset = *view_of(query_offset, device);
  }
  return options;
}

void Case::add_normal_gradients(Random& random) {
  const Sizes n = sizes();
  d_out = Tensor(q.dtype(), {n.batch, n.heads, n.query_len, n.value_dim},
                 [&] { return random.normal(); });
}

void Case::add_relative_bias(Random& random) {
  const Sizes n = sizes();
  const int64_t width = 2 * random.pick({2, 20, 100, 400}) + 1;
  relative_bias =
      Tensor(random.pick({DType::float32, DType::bfloat16}),
             random.pick({Dims{width}, Dims{n.heads, width}, Dims{n.batch, n.heads, width}}),
             [&] { return random.normal(); });
}

DType Case::type_of(Result::Field field) const {
  if (field == &Result::out || field == &Result::d_q) return q.dtype();
  return field == &Result::d_k || field == &Result::d_v ? k.dtype() : sum_type(q.dtype());
}

Result Case::run(Executor* executor, Random* layout) const {
  const Sizes n = sizes();
  const int device = checker_for("", executor).device();
  const auto on = [&](const Tensor& tensor) { return tensor.view().on(device); };
  std::vector<std::pair<Result::Field, Tensor>> outputs;
  const auto output = [&](Result::Field field, const Dims& shape) {
    const Tensor tensor(type_of(field), shape, 77);  // 77 shows any element that is not written.
    return outputs.emplace_back(field, layout != nullptr ? tensor.scrambled(*layout) : tensor)
        .second.view()
        .on(device);
  };
  const View out = output(&Result::out, {n.batch, n.heads, n.query_len, n.value_dim});
  const Tensor state(sum_type(q.dtype()), {n.batch, n.heads, n.query_len, 2});
  AttentionOptions all = options(device);
  all.lse = output(&Result::lse, {n.batch, n.heads, n.query_len});
  all.state = on(state);
  all.executor = executor;
  w ? additive_attention(q, k, v, *w, out, all) : attention(on(q), on(k), on(v), out, all);

  if (d_out) {
    Gradients gradients{.q = output(&Result::d_q, {n.batch, n.heads, n.query_len, n.head_dim}),
                        .k = output(&Result::d_k, {n.batch, n.kv_heads, n.key_len, n.head_dim}),
                        .v = output(&Result::d_v, {n.batch, n.kv_heads, n.key_len, n.value_dim})};
    if (bias) gradients.bias = output(&Result::d_bias, bias->shape());
    if (sinks) gradients.sinks = output(&Result::d_sinks, sinks->shape());
    if (relative_bias)
      gradients.relative_bias = output(&Result::d_relative_bias, relative_bias->shape());
    if (w) gradients.w = output(&Result::d_w, w->shape());
    const BackwardInputs inputs{
        .out = out, .state = on(state), .d_out = on(*d_out), .d_lse = view_of(d_lse, device)};
    w ? additive_attention_backward(q, k, v, *w, inputs, gradients, all)
      : attention_backward(on(q), on(k), on(v), inputs, gradients, all);
  }
  Result result;
  for (const auto& [field, tensor] : outputs) result.*field = tensor.values();
  return result;
}

void Result::append(const Result& more) {
  for (const auto& [name, field] : fields) {
    (this->*field).insert((this->*field).end(), (more.*field).begin(), (more.*field).end());
  }
}

testing::AssertionResult same_bits(const Result& first, const Result& second) {
  for (const auto& [name, field] : Result::fields) {
    if (!identical(first.*field, second.*field)) {
      return testing::AssertionFailure() << name << " differs";
    }
  }
  return testing::AssertionSuccess();
}

Case Case::only(int64_t sequence) const {
  const auto cut = [&](Tensor& tensor, int batched_rank) {
    if (tensor.shape().size() == batched_rank && tensor.shape()[0] > 1) {
      tensor = tensor.narrowed(0, sequence, 1);
    }
  };
  Case one = *this;
  for (Tensor* tensor : {&one.q, &one.k, &one.v}) cut(*tensor, 4);
  for (const auto& [option, rank] : {std::pair{&one.query_offset, 1},
                                     {&one.key_lengths, 1},
                                     {&one.mask, 4},
                                     {&one.bias, 4},
                                     {&one.alibi_slopes, 2},
                                     {&one.sinks, 2},
                                     {&one.relative_bias, 3},
                                     {&one.d_out, 4},
                                     {&one.d_lse, 3}}) {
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
  array("relative_bias", call.relative_bias);
  array("sinks", call.sinks);
  array("w", call.w);
  array("d_lse", call.d_lse);
  if (call.dropout > 0) stream << "dropout " << call.dropout << ' ';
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
  for (std::size_t index = 0; index < values.size(); index += width) {
    column.push_back(values[index]);
  }
  return column;
}

}  // namespace regard::test
