// Inputs of the kinds that have broken other attention kernels.
#include <cfenv>
#include <cmath>
#include <limits>

#include "base/elements.h"
#include "support/bound.h"
#include "support/reference.h"
#include "support/targets.h"

namespace regard::test {
namespace {

Values means(const Case& call) {
  return first_column(call.run().out);
}

void fill_row(const Tensor& tensor, int64_t batch, int64_t row, double value) {
  for (int64_t d = 0; d < tensor.shape()[3]; ++d) tensor.set({batch, 0, row, d}, value);
}

ON_EVERY_KERNEL(EdgeCase);

TEST_P(EdgeCase, ARowWithNoVisibleKeyIsZero) {
  Case call = uniform_inputs({.query_len = 4, .key_len = 4});
  call.causal = true;
  call.window = {.left = 1, .right = 0};
  call.mask = Tensor(DType::boolean, {4}, {1, 1, 0, 0});
  EXPECT_TRUE(near(means(call), {1, 1.5, 2, 0}));
  EXPECT_EQ(call.run().lse[3], -inf);
  call.sinks = Tensor(DType::float32, {1}, 2.5);
  EXPECT_EQ(means(call)[3], 0);
  EXPECT_EQ(call.run().lse[3], 2.5);
}

TEST_P(EdgeCase, TheFirstTilesAllHidden) {
  Case call = uniform_inputs({.query_len = 600, .key_len = 600});
  int64_t flat = -1;
  call.bias = Tensor(DType::float32, {600, 600}, [&] {
    ++flat;
    const int64_t behind = flat / 600 - flat % 600;
    return behind >= 0 && behind <= 9 ? 0 : -inf;
  });
  const Values out = means(call);
  for (int i = 9; i < 600; ++i) EXPECT_NEAR(out[i], i - 3.5, 1e-4);
}

TEST_P(EdgeCase, AHugeFiniteBiasIsANumber) {
  for (const auto& [dtype, lowest] :
       {std::pair<DType, double>{DType::float32, std::numeric_limits<float>::lowest()},
        {DType::float64, std::numeric_limits<double>::lowest()}}) {
    Case call = uniform_inputs({.query_len = 3, .key_len = 3});
    call.bias = Tensor(dtype, {3, 1}, {lowest, 0, 0});
    EXPECT_TRUE(near(means(call), {2, 2, 2}));
  }
}

TEST_P(EdgeCase, NanBehindAMaskStaysThere) {
  for (const DType dtype : floating_types) {
    Case call = uniform_inputs({.query_len = 2, .key_len = 2}, dtype);
    fill_row(call.k, 0, 1, nan);
    fill_row(call.v, 0, 1, nan);
    call.mask = Tensor(DType::boolean, {2}, {1, 0});
    EXPECT_TRUE(near(means(call), {1, 1}));
    call.mask.reset();
    call.causal = true;
    EXPECT_TRUE(near(means(call), {1, nan}));
  }
}

// Only the rules, masks and the bias hide a key. A product of -inf is a weight of 0, times NaN.
TEST_P(EdgeCase, AScoreOfMinusInfinityDoesNotHideANanValue) {
  for (const int64_t queries : {1, 3, 70}) {
    Case call = uniform_inputs({.query_len = queries, .key_len = 100});
    for (int64_t query = 0; query < queries; ++query) fill_row(call.q, 0, query, 1);
    fill_row(call.k, 0, 80, -inf);
    EXPECT_TRUE(near(means(call), Values(queries, (5050 - 81) / 99.0), 1e-4));
    for (const double value : {nan, inf}) {
      fill_row(call.v, 0, 80, value);
      EXPECT_TRUE(near(means(call), Values(queries, nan)));
    }
    call.bias = Tensor(DType::float32, {100}, 0.0);
    call.bias->set({80}, -inf);
    EXPECT_TRUE(near(means(call), Values(queries, (5050 - 81) / 99.0), 1e-4));
  }
}

TEST_P(EdgeCase, NoHiddenKeyChangesABit) {
  for (int seed = 0; seed < cases(200); ++seed) {
    Random random(seed);
    const Case call = random_case(random, 140);
    const Result before = call.run();
    const int64_t key = random.between(0, call.sizes().key_len - 1);
    const auto spoil = [&](const Tensor& tensor, double value) {
      const Tensor rows = tensor.narrowed(2, key, 1);
      rows.assign(Values(element_count(rows.shape()), value));
    };
    spoil(call.v, nan);
    const Values reached = reference(call).out;  // NaN in just the rows that see the key
    spoil(call.v, random.pick({nan, inf, -inf, -1.0}));
    spoil(call.k, random.pick({nan, inf, -inf}));

    Values after = call.run().out;
    for (std::size_t index = 0; index < after.size(); ++index) {
      if (std::isnan(reached[index])) after[index] = before.out[index];
    }
    EXPECT_TRUE(identical(after, before.out)) << call << ", seed " << seed;
  }
}

TEST_P(EdgeCase, AVisibleValueThatIsNotFiniteReachesItsOwnChannel) {
  for (const DType dtype : floating_types) {
    Random random(1);
    Case call = normal_inputs(random, {.query_len = 70, .key_len = 70}, dtype);
    call.causal = true;
    call.v.set({20, 1}, nan);
    call.v.set({30, 2}, inf);
    call.v.set({66, 3}, -inf);
    call.v.set({68, 3}, inf);
    EXPECT_TRUE(matches_reference(call, call.run()));
  }
}

TEST_P(EdgeCase, NanInUnusedSlots) {
  Case call = uniform_inputs({.batch = 2, .key_len = 3});
  for (const int64_t key : {1, 2}) {
    fill_row(call.k, 0, key, nan);
    fill_row(call.v, 0, key, nan);
  }
  call.key_lengths = Tensor(DType::int32, {2}, {1, 3});
  EXPECT_TRUE(near(means(call), {1, 2}));
}

TEST_P(EdgeCase, NanInAQuerySpoilsOnlyItsRow) {
  for (const DType dtype : floating_types) {
    Random random(2);
    Case call = normal_inputs(random, {.query_len = 30, .key_len = 70}, dtype);
    call.softcap = dtype == DType::float32 ? std::optional(5.0) : std::nullopt;
    Result expected = call.run();
    call.q.set({11, 3}, nan);
    std::fill_n(&expected.out[88], 8, nan);
    expected.lse[11] = nan;
    EXPECT_TRUE(identical(call.run().out, expected.out));
    EXPECT_TRUE(identical(call.run().lse, expected.lse));
  }
}

TEST_P(EdgeCase, CausalAlignsWithTheLastKeyUnlessToldOtherwise) {
  Case call = uniform_inputs({.query_len = 2, .key_len = 5});
  call.causal = true;
  EXPECT_TRUE(near(means(call), {2.5, 3}));
  call.query_offset = Tensor(DType::int64, {}, 0);
  EXPECT_TRUE(near(means(call), {1, 1.5}));
}

TEST_P(EdgeCase, MoreQueriesThanKeys) {
  Case call = uniform_inputs({.query_len = 3, .key_len = 1});
  call.causal = true;
  EXPECT_TRUE(near(means(call), {0, 0, 1}));
}

TEST_P(EdgeCase, VeryNegativeScores) {
  Case call = uniform_inputs({.key_len = 3, .head_dim = 64, .value_dim = 8});
  call.q = Tensor(DType::float32, call.q.shape(), 32);
  call.k = Tensor(DType::float32, call.k.shape(), -32);
  call.scale = 1;
  EXPECT_TRUE(near(means(call), {2}));
}

TEST_P(EdgeCase, ARankThreeMaskIsPerHead) {
  Case call = uniform_inputs({.batch = 2, .heads = 2, .kv_heads = 2, .key_len = 2});
  call.mask = Tensor(DType::boolean, {2, 1, 2}, {1, 0, 0, 1});
  EXPECT_TRUE(near(means(call), {1, 2, 1, 2}));
}

TEST_P(EdgeCase, AnyByteButZeroKeepsAKey) {
  const Case call = uniform_inputs({.key_len = 9});
  const std::uint8_t bytes[] = {0, 2, 0, 128, 0, 255, 0, 0, 64};
  const Tensor out(DType::float32, {1, 1, 1, 8});
  attention(call.q, call.k, call.v, out, {.mask = ConstView(bytes, DType::boolean, {9})});
  EXPECT_TRUE(near(first_column(out.values()), {(2 + 4 + 6 + 9) / 4.0}));
}

TEST_P(EdgeCase, NoKeys) {
  const Result result = uniform_inputs({.query_len = 3, .key_len = 0}).run();
  EXPECT_TRUE(identical(result.out, Values(24, 0)));
  EXPECT_TRUE(identical(result.lse, Values(3, -inf)));
}

TEST_P(EdgeCase, NoQueriesHeadsOrSequences) {
  for (const Sizes& sizes : {Sizes{.query_len = 0}, Sizes{.batch = 0}, Sizes{.heads = 0},
                             Sizes{.heads = 0, .kv_heads = 0}}) {
    EXPECT_TRUE(uniform_inputs(sizes).run().out.empty());
  }
}

TEST_P(EdgeCase, SixteenBitInputsAreSummedInFloat32) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    Case call = uniform_inputs({.key_len = 4096}, dtype);
    call.v = Tensor(dtype, call.v.shape(), 100);
    EXPECT_TRUE(near(means(call), {100}, 0));
  }
}

TEST_P(EdgeCase, TheSoftcapComesBeforeTheMask) {
  Case call = uniform_inputs({.key_len = 2});
  call.softcap = 1;
  call.bias = Tensor(DType::float32, {2}, {0, -inf});
  EXPECT_TRUE(near(means(call), {1}));
}

TEST_P(EdgeCase, AWindowIncludesBothEnds) {
  Case call = uniform_inputs({.query_len = 8, .key_len = 8});
  call.causal = true;
  call.window.left = 3;
  EXPECT_NEAR(means(call)[7], 6.5, 1e-6);
  call.causal = false;
  call.window = {.left = std::numeric_limits<int64_t>::max(),
                 .right = std::numeric_limits<int64_t>::max()};
  EXPECT_TRUE(near(means(call), Values(8, 4.5)));
}

TEST_P(EdgeCase, ASinkJoinsOnlyTheDenominator) {
  Case call = uniform_inputs({.key_len = 3});
  call.sinks = Tensor(DType::float32, {1}, 0);
  EXPECT_TRUE(near(means(call), {1.5}));
  call.sinks = Tensor(DType::float32, {1}, -inf);
  EXPECT_TRUE(near(means(call), {2}));
}

TEST_P(EdgeCase, GroupedHeadsAreConsecutive) {
  Case call = uniform_inputs({.heads = 6, .kv_heads = 2, .value_dim = 1});
  call.v.assign({1, 2});
  EXPECT_TRUE(near(call.run().out, {1, 1, 1, 2, 2, 2}));
}

TEST_P(EdgeCase, LeadingAxesBroadcastAndAMatrixIsOneHead) {
  Random random(3);
  const auto normal = [&] { return random.normal(); };
  const Tensor q(DType::float32, {2, 1, 1, 5, 8}, normal);
  const Tensor k(DType::float32, {3, 1, 7, 8}, normal);
  const Tensor v(DType::float32, {7, 4}, normal);
  const Tensor out(DType::float32, {2, 3, 1, 5, 4});
  attention(q, k, v, out);
  for (int64_t a = 0; a < 2; ++a) {
    for (int64_t b = 0; b < 3; ++b) {
      const Tensor one(DType::float32, {5, 4});
      attention(Tensor(DType::float32, {5, 8}, q.narrowed(0, a, 1).values()),
                Tensor(DType::float32, {7, 8}, k.narrowed(0, b, 1).values()), v, one);
      EXPECT_TRUE(identical(out.narrowed(0, a, 1).narrowed(1, b, 1).values(), one.values()));
    }
  }
}

TEST_P(EdgeCase, ARowThatSeesNoKeyGivesItsSinkNoGradient) {
  Random random(4);
  Case call = normal_inputs(random, {.key_len = 9});
  call.sinks = Tensor(DType::float32, {1}, 0.3);
  call.key_lengths = Tensor(DType::int32, {1}, 0);
  call.d_out = Tensor(DType::float32, {1, 1, 1, 8}, std::nan(""));
  EXPECT_EQ(call.run().d_sinks, Values{0});
}

TEST_P(EdgeCase, TheCallersFloatingPointModeIsNeitherUsedNorChanged) {
  Random random(4);
  Case call = normal_inputs(random, {.query_len = 9, .key_len = 9, .head_dim = 7}, DType::float64);
  call.sinks = Tensor(DType::float64, {1}, 0.3);
  call.dropout = 0.3;
  call.add_normal_gradients(random);
  const Result expected = call.run();
  for (const int mode : {FE_UPWARD, FE_DOWNWARD}) {
    std::fesetround(mode);
    const Result result = call.run();
    const int rounding = std::fegetround();
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(rounding, mode);
    EXPECT_TRUE(same_bits(result, expected));
  }
  const volatile float smallest = std::numeric_limits<float>::min();
  EXPECT_GT(smallest / 4, 0);
}

}  // namespace
}  // namespace regard::test
