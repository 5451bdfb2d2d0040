// Inputs of the kinds that have broken other attention kernels. Each runs as it is, and again with
// enough rows for the plain forward kernel.
#include "cuda/machine.h"
#include "regard/backward.h"
#include "support/bound.h"
#include "support/reference.h"

namespace regard::test {
namespace {

class GpuEdgeCase : public testing::TestWithParam<int64_t> {
 protected:
  static Case uniform(int64_t queries, int64_t keys, int64_t batch = 1) {
    Case call = uniform_inputs({.batch = batch,
                                .heads = ceil_div(GetParam(), queries),
                                .query_len = queries,
                                .key_len = keys},
                               DType::float16);
    call.d_out = Tensor(DType::float16, call.q.shape(), 1);
    return call;
  }

  /// Of each sequence's first head. The gradients must be right too, where they are numbers.
  Values means(const Case& call) {
    const Result result = call.run(&gpu);
    const Sizes n = call.sizes();
    const Tensor out(DType::float64, {n.batch, n.heads, n.query_len, n.value_dim}, result.out);
    if (std::ranges::none_of(result.out, [](double x) { return std::isnan(x); })) {
      EXPECT_TRUE(matches_reference(call, result));
    }
    return out.narrowed(1, 0, 1).narrowed(3, 0, 1).values();
  }

  static void spoil(const Tensor& tensor, int64_t row, double value = nan) {
    const Tensor own = tensor.narrowed(0, 0, 1).narrowed(2, row, 1);
    own.assign(Values(element_count(own.shape()), value));
  }

  TestGpu gpu;
};

INSTANTIATE_TEST_SUITE_P(Rows, GpuEdgeCase, testing::Values(1, 65));

TEST_P(GpuEdgeCase, ARowWithNoVisibleKeyIsZeroWhateverItHolds) {
  Case call = uniform(4, 4);
  call.causal = true;
  call.window.left = 1;
  call.mask = Tensor(DType::boolean, {4}, {1, 1, 0, 0});
  spoil(call.q, 3);
  spoil(*call.d_out, 3);
  EXPECT_TRUE(near(means(call), {1, 1.5, 2, 0}));
  call.sinks = Tensor(DType::float32, {1}, 2.5);
  EXPECT_EQ(means(call)[3], 0);
}

TEST_P(GpuEdgeCase, TheFirstTilesAllHidden) {
  Case call = uniform(600, 600);
  int64_t flat = -1;
  call.bias = Tensor(DType::float32, {600, 600}, [&] {
    ++flat;
    const int64_t behind = flat / 600 - flat % 600;
    return behind >= 0 && behind <= 9 ? 0 : -inf;
  });
  const Values out = means(call);
  for (int i = 9; i < 600; ++i) EXPECT_EQ(out[i], i - 3.5);
}

TEST_P(GpuEdgeCase, AHugeFiniteBiasIsANumber) {
  Case call = uniform(3, 3);
  call.bias = Tensor(DType::float32, {3, 1}, {std::numeric_limits<float>::lowest(), 0, 0});
  const Result result = call.run(&gpu);
  EXPECT_TRUE(near(result.out, Values(result.out.size(), 2)));
  EXPECT_TRUE(near(result.d_v, Values(24, static_cast<double>(call.sizes().heads)), 0.01));
}

TEST_P(GpuEdgeCase, NanBehindAMaskStaysThere) {
  Case call = uniform(2, 2);
  spoil(call.k, 1);
  spoil(call.v, 1);
  call.mask = Tensor(DType::boolean, {2}, {1, 0});
  EXPECT_TRUE(near(means(call), {1, 1}));
  call.mask.reset();
  call.causal = true;
  EXPECT_TRUE(near(means(call), {1, nan}));
}

TEST_P(GpuEdgeCase, AVisibleValueThatIsNotFiniteReachesItsOwnChannel) {
  Random random(1);
  Case call = normal_inputs(random, {.heads = GetParam() % 3, .query_len = 50, .key_len = 70},
                            DType::bfloat16);
  call.causal = true;
  call.v.set({30, 1}, nan);
  call.v.set({40, 2}, inf);
  call.v.set({66, 3}, -inf);
  call.v.set({68, 3}, inf);
  EXPECT_TRUE(matches_reference(call, call.run(&gpu)));
}

TEST_P(GpuEdgeCase, NanInUnusedSlots) {
  Case call = uniform(1, 3, 2);
  for (const Tensor& tensor : {call.k, call.v}) {
    spoil(tensor, 1);
    spoil(tensor, 2);
  }
  call.key_lengths = Tensor(DType::int32, {2}, {1, 3});
  EXPECT_TRUE(near(means(call), {1, 2}));
}

TEST_P(GpuEdgeCase, NanInAQuerySpoilsOnlyItsRow) {
  const Case call = uniform(3, 3);
  spoil(call.q, 1);
  EXPECT_TRUE(near(means(call), {2, nan, 2}));
}

TEST_P(GpuEdgeCase, CausalAlignsWithTheLastKeyUnlessToldOtherwise) {
  Case call = uniform(2, 5);
  call.causal = true;
  EXPECT_TRUE(near(means(call), {2.5, 3}));
  call.query_offset = Tensor(DType::int64, {}, 0);
  EXPECT_TRUE(near(means(call), {1, 1.5}));
  call = uniform(3, 1);
  call.causal = true;
  EXPECT_TRUE(near(means(call), {0, 0, 1}));
}

TEST_P(GpuEdgeCase, VeryNegativeScores) {
  Case call = uniform_inputs({.heads = GetParam(), .key_len = 3, .head_dim = 64, .value_dim = 8},
                             DType::bfloat16);
  call.q = Tensor(DType::bfloat16, call.q.shape(), 32);
  call.k = Tensor(DType::bfloat16, call.k.shape(), -32);
  call.scale = 1;
  EXPECT_TRUE(near(means(call), {2}));
}

TEST_P(GpuEdgeCase, NoKeysQueriesHeadsOrSequences) {
  EXPECT_TRUE(near(means(uniform(3, 0)), {0, 0, 0}));
  for (const Sizes& sizes : {Sizes{.query_len = 0}, Sizes{.batch = 0}, Sizes{.heads = 0},
                             Sizes{.heads = 0, .kv_heads = 0}}) {
    Case call = uniform_inputs(sizes, DType::float16);
    call.d_out = call.q;
    call.bias = call.sinks = Tensor(DType::float32, {1});
    const Result result = call.run(&gpu);
    for (const auto& [name, field] : Result::fields) {
      EXPECT_EQ(result.*field, Values((result.*field).size(), 0)) << name;
    }
  }
}

TEST_P(GpuEdgeCase, SixteenBitInputsAreSummedInFloat32) {
  Case call = uniform(1, 4096);
  call.v = Tensor(DType::float16, call.v.shape(), 100);
  call.d_out.reset();
  EXPECT_TRUE(near(means(call), {100}, 0));
}

TEST_P(GpuEdgeCase, TheSoftcapComesBeforeTheMask) {
  Case call = uniform(1, 2);
  call.softcap = 1;
  call.bias = Tensor(DType::float32, {2}, {0, -inf});
  EXPECT_TRUE(near(means(call), {1}));
}

TEST_P(GpuEdgeCase, AWindowIncludesBothEnds) {
  Case call = uniform(8, 8);
  call.causal = true;
  call.window.left = 3;
  EXPECT_EQ(means(call)[7], 6.5);
}

TEST_P(GpuEdgeCase, ASinkJoinsOnlyTheDenominator) {
  Case call = uniform(1, 3);
  call.sinks = Tensor(DType::float32, {1}, 0);
  EXPECT_TRUE(near(means(call), {1.5}));
  call.sinks = Tensor(DType::float32, {1}, -inf);
  EXPECT_TRUE(near(means(call), {2}));
}

TEST(Gpu, TheSoftcapsGradient) {
  TestGpu gpu;
  const auto column = [](const Values& values) {
    return Tensor(DType::float16, {1, 1, std::ssize(values), 1}, values);
  };
  const Case call{.q = column({1}),
                  .k = column({2, 0}),
                  .v = column({1, 0}),
                  .scale = 1,
                  .softcap = 1,
                  .d_out = column({1})};
  const Result result = call.run(&gpu);
  EXPECT_TRUE(near(result.out, {0.72393}, 5e-4));
  EXPECT_TRUE(near(result.d_q, {0.0282}, 1e-4));
  EXPECT_TRUE(near(result.d_k, {0.0141, -0.1999}, 2e-4));
}

TEST(Gpu, ALoneVisibleKeyGivesItsQueryNoGradient) {
  TestGpu gpu;
  Random random(1);
  Case call = normal_inputs(random, {.heads = 4, .key_len = 97, .head_dim = 16}, DType::float16);
  call.window = {0, 0};
  call.dropout = 0.1;
  call.add_normal_gradients(random);
  EXPECT_EQ(call.run(&gpu).d_q, Values(64, 0));
}

TEST(Gpu, GroupedHeadsAreConsecutive) {
  TestGpu gpu;
  Case call = uniform_inputs({.heads = 6, .kv_heads = 2, .value_dim = 1}, DType::bfloat16);
  call.v.assign({1, 2});
  call.d_out = Tensor(DType::bfloat16, {1, 6, 1, 1}, {1, 2, 3, 4, 5, 6});
  const Result result = call.run(&gpu);
  EXPECT_TRUE(near(result.out, {1, 1, 1, 2, 2, 2}));
  EXPECT_TRUE(near(result.d_v, {6, 15}));
}

TEST(Gpu, ARankThreeMaskIsPerHeadAndAnExpandedOneIsNotCopied) {
  TestGpu gpu;
  Case call = uniform_inputs({.batch = 2, .heads = 2, .kv_heads = 2, .key_len = 2}, DType::float16);
  call.mask = Tensor(DType::boolean, {2, 1, 2}, {1, 0, 0, 1});
  EXPECT_TRUE(near(first_column(call.run(&gpu).out), {1, 2, 1, 2}));
  call = uniform_inputs({.batch = 8, .query_len = 128, .key_len = 128}, DType::float16);
  int row = 0;
  call.mask =
      Tensor(DType::boolean, {1, 1, 128, 1}, [&] { return row++ % 2; }).expanded({8, 1, 128, 128});
  EXPECT_TRUE(matches_reference(call, call.run(&gpu)));
  EXPECT_LT(gpu.scratch_bytes, 128 * 9);
}

TEST(Gpu, DropoutClearsTheWeightsThatTheCpuDoes) {
  TestGpu gpu;
  Case call = uniform_inputs(
      {.batch = 2, .heads = 2, .query_len = 64, .key_len = 64, .head_dim = 64}, DType::bfloat16);
  int flat = 0;
  call.v = Tensor(DType::bfloat16, call.v.shape(), [&] { return flat++ % 4096 % 65 == 0; });
  call.d_out = Tensor(DType::bfloat16, call.q.shape(), 1);
  call.dropout = 0.5;
  call.seed = 0xfedcba9876543210;
  const Result result = call.run(&gpu);
  EXPECT_EQ(result.out, call.run().out);
  EXPECT_EQ(result.d_v, call.run().d_v);
}

TEST(Gpu, RowsPastTheLastOffsetAreZero) {
  TestGpu gpu;
  const Tensor zeros(DType::float16, {8, 1, 1});
  const Tensor v(DType::float16, {8, 1, 1}, {1, 2, 3, 4, 5, 6, 7, 8});
  const Tensor all(DType::float16, {8, 4, 1}, 77);  // out, dq, dk and dv side by side
  const Tensor state(DType::float32, {8, 1, 2}, 77);
  const Tensor offsets(DType::int64, {2}, {0, 5});
  const auto part = [&](int which) { return on_gpu(all.narrowed(1, which, 1)); };
  const AttentionOptions options{.state = on_gpu(state), .executor = &gpu};
  attention_varlen(on_gpu(zeros), on_gpu(zeros), on_gpu(v), on_gpu(offsets), on_gpu(offsets),
                   part(0), options);
  attention_varlen_backward(on_gpu(zeros), on_gpu(zeros), on_gpu(v), on_gpu(offsets),
                            on_gpu(offsets),
                            {.out = part(0), .state = on_gpu(state), .d_out = on_gpu(v)},
                            {.q = part(1), .k = part(2), .v = part(3)}, options);
  EXPECT_TRUE(near(all.narrowed(0, 4, 1).values(), {3, 0, 0, 3}, 2e-3));
  EXPECT_EQ(all.narrowed(0, 5, 3).values(), Values(12, 0));
  EXPECT_EQ(state.narrowed(0, 7, 1).values(), (Values{-inf, 0}));
}

}  // namespace
}  // namespace regard::test
