#include "base/elements.h"
#include "regard/backward.h"
#include "support/packed.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Varlen);

TEST_P(Varlen, EachSequenceGetsTheBitsOfADenseCall) {
  Threads threads(3);
  for (int seed = 0; seed < cases(100); ++seed) {
    Random random(seed);
    const Packed packed(random);
    const Sizes& n = packed.sizes;
    Result expected;
    for (const Case& one : packed.sequences) {
      const Result dense = one.run();
      const Sizes own = one.sizes();
      expected.append({.out = tokens_first(dense.out, n.heads, own.query_len, n.value_dim),
                       .lse = tokens_first(dense.lse, n.heads, own.query_len, 1),
                       .d_q = tokens_first(dense.d_q, n.heads, own.query_len, n.head_dim),
                       .d_k = tokens_first(dense.d_k, n.kv_heads, own.key_len, n.head_dim),
                       .d_v = tokens_first(dense.d_v, n.kv_heads, own.key_len, n.value_dim)});
    }

    const Tensor q = packed.joined(&Case::q).scrambled(random);
    const Tensor k = packed.joined(&Case::k);
    const Tensor v = packed.joined(&Case::v).scrambled(random);
    const Tensor d_out = packed.joined([](const Case& one) { return *one.d_out; });
    const auto like = [&](const Tensor& input) {
      return Tensor(input.dtype(), input.shape(), 77).scrambled(random);
    };
    const std::array outputs{like(d_out), like(q), like(k), like(v)};
    const auto& [out, d_q, d_k, d_v] = outputs;
    const Tensor lse(sum_type(packed.dtype), {q.shape()[0], n.heads}, 77);
    const Tensor state(lse.dtype(), concat(lse.shape(), {2}));
    const Tensor q_offsets = packed.offsets(&Case::q).scrambled(random);
    const Tensor k_offsets = packed.offsets(&Case::k);
    AttentionOptions options = packed.sequences[0].options();
    options.lse = lse.view();
    options.state = state.view();
    options.executor = &threads;
    attention_varlen(q, k, v, q_offsets, k_offsets, out, options);
    attention_varlen_backward(q, k, v, q_offsets, k_offsets,
                              {.out = out, .state = state, .d_out = d_out},
                              {.q = d_q.view(), .k = d_k.view(), .v = d_v.view()}, options);
    EXPECT_TRUE(
        same_bits({out.values(), lse.values(), d_q.values(), d_k.values(), d_v.values()}, expected))
        << ", seed " << seed;
  }
}

TEST_P(Varlen, RowsPastTheLastOffsetAreZero) {
  const Tensor zeros(DType::float32, {8, 1, 1});
  const Tensor v(DType::float32, {8, 1, 1}, {1, 2, 3, 4, 5, 6, 7, 8});
  const Tensor out(DType::float32, {8, 1, 1}, 77);
  const Tensor lse(DType::float32, {8, 1}, 77);
  const Tensor offsets(DType::int64, {2}, {0, 5});
  const Tensor state(DType::float32, {8, 1, 2});
  attention_varlen(zeros, zeros, v, offsets, offsets, out,
                   {.lse = lse.view(), .state = state.view()});
  EXPECT_TRUE(near(out.values(), {3, 3, 3, 3, 3, 0, 0, 0}));
  EXPECT_EQ(lse.at({5, 0}), -infinity<double>);

  const Tensor all(DType::float32, {8, 3, 1}, 77);  // dq, dk and dv side by side
  attention_varlen_backward(zeros, zeros, v, offsets, offsets,
                            {.out = out, .state = state, .d_out = v},
                            {.q = all.narrowed(1, 0, 1).view(),
                             .k = all.narrowed(1, 1, 1).view(),
                             .v = all.narrowed(1, 2, 1).view()});
  EXPECT_TRUE(near(all.narrowed(1, 2, 1).values(), {3, 3, 3, 3, 3, 0, 0, 0}));
  EXPECT_TRUE(near(all.narrowed(1, 0, 2).values(), Values(16, 0)));

  const Tensor none(DType::int64, {1}, 0);
  attention_varlen(zeros, zeros, v, none, none, out);
  EXPECT_TRUE(near(out.values(), Values(8, 0)));
}

TEST_P(Varlen, EachSequenceCanHaveItsOwnQueryOffset) {
  const Tensor q(DType::float32, {2, 1, 1});
  const Tensor k(DType::float32, {6, 1, 1});
  const Tensor v(DType::float32, {6, 1, 1}, {1, 2, 3, 1, 2, 3});
  const Tensor out(DType::float32, {2, 1, 1});
  const Tensor positions(DType::int32, {2}, {1, 0});
  attention_varlen(q, k, v, Tensor(DType::int32, {3}, {0, 1, 2}),
                   Tensor(DType::int32, {3}, {0, 3, 6}), out,
                   {.causal = true, .query_offset = ConstView(positions.view())});
  EXPECT_TRUE(near(out.values(), {1.5, 1}));
}

}  // namespace
}  // namespace regard::test
