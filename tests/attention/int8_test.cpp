#include <cmath>
#include <numeric>

#include "support/cache.h"
#include "support/case.h"
#include "support/errors.h"
#include "support/reference.h"
#include "support/targets.h"

namespace regard::test {
namespace {

/// The integer products take smaller calls here than they are good for.
class Int8Attention : public OnEveryTarget {
 protected:
  void SetUp() override {
    const cpu::Path& given = GetParam().path;
    int8 = given.find<cpu::Int8Kernels<float>>(formats::int8, formats::int8).product;
    int8.fewest = 32;
    std::vector<const cpu::Target*> targets = given.targets();
    targets.insert(targets.begin(), &first_);
    cpu::use_path(&own_path_.emplace(targets));
  }

  cpu::Int8Kernels<float> int8;

 private:
  cpu::ProductRow row_{&formats::int8, &formats::int8, &int8};
  cpu::Target first_{.name = "int8", .needs = 0, .products = {&row_, 1}, .probes = {}};
  std::optional<cpu::Path> own_path_;
};
INSTANTIATE_TEST_SUITE_P(On, Int8Attention, testing::ValuesIn(tested_integer_targets()),
                         testing::PrintToStringParamName());

Sizes int8_sizes(int64_t keys, int64_t head_dim, int64_t value_dim) {
  return {.query_len = 67, .key_len = keys, .head_dim = head_dim, .value_dim = value_dim};
}

Case in_int8(Case call) {
  call.precision = Precision::int8;
  return call;
}

Case random_int8_case(Random& random, bool light) {
  Sizes n = int8_sizes(random.between(64, light ? 100 : 400), 0, 0);
  n.batch = random.between(1, 2);
  n.heads = random.pick({1, 1, 3});
  n.query_len = ceil_div(n.query_len, n.heads) + random.between(0, light ? 20 : 100);
  n.head_dim = random.chance(0.5) ? random.pick({32, 64, 128}) : random.between(32, 140);
  n.value_dim = random.chance(0.6) ? n.head_dim : random.between(32, 90);
  Case call = random_case(random, n);
  if (call.scale) *call.scale /= 4;  // The error grows with the scores.
  return in_int8(call);
}

double norm_of(const Values& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

double relative_error(Values actual, const Values& expected) {
  std::ranges::transform(actual, expected, actual.begin(), std::minus());
  return norm_of(actual) / std::max(norm_of(expected), 1e-30);
}

TEST_P(Int8Attention, IsWithinThreePercentOnNormalInputsWithAnyOptions) {
  double largest = 0;
  for (int seed = 0; seed < cases(40); ++seed) {
    Random random(seed);
    const Case call = random_int8_case(random, light());
    const double error = relative_error(call.run(nullptr, &random).out, reference(call).out);
    EXPECT_LT(error, 0.03) << call << ", seed " << seed;
    largest = std::max(largest, error);
  }
  EXPECT_EQ(largest > 0.005, int8.strips.score != nullptr);
}

TEST_P(Int8Attention, HasTheSameBitsOnAnyThreadsAndInAnyBatch) {
  for (int seed = 0; seed < cases(20); ++seed) {
    Random random(seed);
    const Case call = random_int8_case(random, light());
    Result joined;
    for (int64_t sequence = 0; sequence < call.sizes().batch; ++sequence)
      joined.append(call.only(sequence).run(&serial_executor()));
    Threads threads(7);
    EXPECT_TRUE(same_bits(call.run(&threads, &random), joined)) << call << ", seed " << seed;
  }
}

TEST_P(Int8Attention, KeepsScoresWithinTheirBoundAmongOutliers) {
  Random random(0);
  for (const int64_t size : {33, 64, cpu::widest_int8_head}) {
    Case call = in_int8(normal_inputs(random, int8_sizes(96, size, 32)));
    const int64_t queries = call.sizes().query_len;
    call.mask = Tensor(DType::boolean, {queries, 96});  // So the log-sum-exp is one score.
    for (int64_t query = 0; query < queries; ++query) {
      call.mask->set({query, query % 96}, 1);
      call.q.set({0, 0, query, random.between(0, size - 1)}, random.pick({1.0, 40.0, -1e4}));
      call.k.set({0, 0, query % 96, random.between(0, size - 1)}, random.pick({1.0, -40.0, 1e4}));
    }
    const Values scores = call.run().lse;
    const Values exact = reference(call).lse;
    for (int64_t query = 0; query < queries; ++query) {
      const double bound = norm_of(call.q.narrowed(2, query, 1).values()) *
                           norm_of(call.k.narrowed(2, query % 96, 1).values()) / 80;
      ASSERT_NEAR(scores[query], exact[query], bound) << size << ", query " << query;
    }
  }
}

TEST_P(Int8Attention, MovesAWeightByAnEightiethOfItsTilesLargestAtMost) {
  Random random(1);
  Case call = in_int8(uniform_inputs(int8_sizes(128, 32, 128)));
  int64_t flat = 0;
  call.v = Tensor(DType::float32, {1, 1, 128, 128}, [&] { return flat++ % 129 == 0 ? 1.0 : 0.0; });
  call.bias =
      Tensor(DType::float32, {call.sizes().query_len, 128}, [&] { return 3 * random.normal(); });
  const Values weights = call.run().out;
  const Values exact = reference(call).out;
  for (std::size_t first = 0; first < exact.size(); first += cpu::tile_keys) {
    const auto tile = [&](const Values& all) {
      return Values(&all[first], &all[first] + cpu::tile_keys);
    };
    ASSERT_TRUE(near(tile(weights), tile(exact), std::ranges::max(tile(exact)) / 80)) << first;
  }
}

TEST_P(Int8Attention, LosesNoWeightInAFlatTailOrAtAValueOfZero) {
  for (const double strong_value : {1.0, 0.0}) {
    Case call = in_int8(uniform_inputs(int8_sizes(light() ? 200 : 2500, 32, 32)));
    call.v = Tensor(DType::float32, call.v.shape(), 1);
    call.v.narrowed(2, 5, 1).assign(Values(32, strong_value));
    call.bias = Tensor(DType::float32, {call.sizes().key_len}, -7);
    call.bias->set({5}, 0);
    EXPECT_TRUE(near(call.run().out, reference(call).out, 1e-5));
  }
}

TEST_P(Int8Attention, AHiddenKeyChangesNothingAndAVisibleNanReachesItsRows) {
  for (const double junk : {nan, inf, 3e38, 1e-38}) {
    Random random(2);
    Case call = in_int8(normal_inputs(random, int8_sizes(130, 40, 33)));
    const int64_t queries = call.sizes().query_len;
    call.mask = Tensor(DType::boolean, {queries, 130}, 1);
    for (int64_t query = 1; query < queries; ++query) call.mask->set({query, 66}, 0);
    const Values clean = call.run().out;
    for (const Tensor* tensor : {&call.v, &call.k}) {
      tensor->set({0, 0, 66, 3}, junk);
      const Values out = call.run().out;
      EXPECT_TRUE(identical({out.begin() + 33, out.end()}, {clean.begin() + 33, clean.end()}))
          << junk;
      EXPECT_TRUE(std::isfinite(junk) || !std::isfinite(out[3])) << junk;
    }
    call.q.set({0, 0, 1, 0}, nan);
    const Values out = call.run().out;
    EXPECT_TRUE(std::isnan(out[33]));
    EXPECT_TRUE(identical({out.begin() + 66, out.end()}, {clean.begin() + 66, clean.end()}));
  }
}

TEST_P(Int8Attention, IsExactWhereItWouldBeSlower) {
  Random random(3);
  for (const Sizes& n : {Sizes{.query_len = 20, .key_len = 200, .head_dim = 64},
                         int8_sizes(60, 32, 32), int8_sizes(100, 16, 32)}) {
    const Case call = normal_inputs(random, n);
    EXPECT_TRUE(same_bits(in_int8(call).run(), call.run())) << call;
  }
}

TEST_P(Int8Attention, DecodesFromAnInt8CachePastNanThatItCannotSee) {
  double largest = 0;
  for (int seed = 0; seed < cases(40); ++seed) {
    Random random(seed);
    KVCache cache({.layers = 1,
                   .kv_heads = 2,
                   .head_dim = random.pick({64, 128}),
                   .value_dim = random.pick({64, 192}),
                   .dtype = DType::int8,
                   .page_size = random.pick({16, 64})});
    const int64_t ids[] = {cache.new_sequence()};
    const int64_t length = random.between(4, light() ? 200 : 1500);
    cache.append(0, make_tokens(cache, 1, nan).k, make_tokens(cache, 1, nan).v);
    extend(cache, 0, length, random);
    cache.append(0, make_tokens(cache, 9, nan).k, make_tokens(cache, 9, nan).v);
    cache.truncate(0, 1 + length);
    const Dims rows{1, 2 * random.pick({1, 3, 4}), random.pick({1, 1, 2})};
    const Tensor q(random.pick({DType::float32, DType::float16}),
                   concat(rows, {cache.options().head_dim}), [&] { return random.normal(); });
    const auto attend = [&](Precision precision, Executor& executor) {
      const Tensor out(q.dtype(), concat(rows, {*cache.options().value_dim}));
      cache.attend(ids, q, out, 0,
                   {.causal = true,
                    .window = {.left = length - 2},
                    .precision = precision,
                    .executor = &executor});
      return out.values();
    };
    Threads threads(5);
    const Values out = attend(Precision::int8, serial_executor());
    EXPECT_TRUE(identical(out, attend(Precision::int8, threads))) << "seed " << seed;
    const double error = relative_error(out, attend(Precision::exact, threads));
    EXPECT_LT(error, 0.02) << "seed " << seed;
    largest = std::max(largest, error);
  }
  EXPECT_EQ(largest > 0, int8.decode.score != nullptr);
}

TEST(Precision, Int8IsRefusedWithGradients) {
  Random random(0);
  Case call = in_int8(uniform_inputs({}));
  call.add_normal_gradients(random);
  EXPECT_EQ(refusal([&] { call.run(); }),
            "attention_backward: precision is int8, expected exact: rounding has no gradients");
}

}  // namespace
}  // namespace regard::test
