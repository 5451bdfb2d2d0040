#include "base/elements.h"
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
      append(expected.out, tokens_first(dense.out, n.heads, one.sizes().query_len, n.value_dim));
      append(expected.lse, tokens_first(dense.lse, n.heads, one.sizes().query_len, 1));
    }

    const Tensor q = packed.joined(&Case::q).scrambled(random);
    const Tensor out =
        Tensor(packed.dtype, {q.shape()[0], n.heads, n.value_dim}, 77).scrambled(random);
    const Tensor lse(sum_type(packed.dtype), {q.shape()[0], n.heads}, 77);
    AttentionOptions options = packed.sequences[0].options();
    options.lse = lse.view();
    options.executor = &threads;
    attention_varlen(q, packed.joined(&Case::k), packed.joined(&Case::v).scrambled(random),
                     packed.offsets(&Case::q).scrambled(random), packed.offsets(&Case::k), out,
                     options);
    EXPECT_TRUE(identical(out.values(), expected.out)) << "seed " << seed;
    EXPECT_TRUE(identical(lse.values(), expected.lse)) << "seed " << seed;
  }
}

TEST_P(Varlen, RowsPastTheLastOffsetAreZero) {
  const Tensor zeros(DType::float32, {8, 1, 1});
  const Tensor v(DType::float32, {8, 1, 1}, {1, 2, 3, 4, 5, 6, 7, 8});
  const Tensor out(DType::float32, {8, 1, 1}, 77);
  const Tensor lse(DType::float32, {8, 1}, 77);
  const Tensor offsets(DType::int64, {2}, {0, 5});
  attention_varlen(zeros, zeros, v, offsets, offsets, out, {.lse = lse.view()});
  EXPECT_TRUE(near(out.values(), {3, 3, 3, 3, 3, 0, 0, 0}));
  EXPECT_EQ(lse.at({5, 0}), -infinity<double>);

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
