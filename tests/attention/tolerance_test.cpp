#include "support/case.h"
#include "support/errors.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Tolerance);

/// Every value is 1, so an output falls short of the exact one by the weight that was dropped.
Case with_unit_values(Random& random, const Sizes& n) {
  Case call = normal_inputs(random, n, random.pick({DType::float32, DType::float64}));
  call.v = Tensor(call.q.dtype(), call.v.shape(), 1);
  call.tolerance = random.pick({1e-3, 1e-2, 0.1, 0.9});
  return call;
}

/// Scores that tempt a bound: a tail whose tiles are each harmless, and together are not, and heavy
/// keys where they are least expected.
Tensor tempting_bias(Random& random, const Sizes& n, double tolerance) {
  const double tail = std::log(tolerance * random.pick({0.3, 0.99, 1.01, 3.0, 30.0}) /
                               static_cast<double>(n.key_len));
  const int64_t heavy =
      random.pick<int64_t>({0, 0, n.key_len - 1, random.between(0, n.key_len - 1)});
  const double slope = random.pick({0.0, 0.0, 4.0, -4.0}) / static_cast<double>(n.key_len);
  int64_t next = 0;
  return {DType::float32, {n.key_len}, [&] {
            const int64_t key = next++;
            if (random.chance(0.001)) return random.pick({-inf, tail + 5});
            return key == heavy ? 0 : tail + slope * static_cast<double>(key);
          }};
}

TEST_P(Tolerance, NoRowLosesMoreThanItOrTheReportSaysOnAnyThreads) {
  SkipReport all;
  for (int seed = 0; seed < cases(150); ++seed) {
    Random random(seed);
    const Sizes n{.heads = random.pick({1, 3}),
                  .query_len = random.pick({1, 2, 40, light() ? 90 : 300}),
                  .key_len = random.between(100, light() ? 1500 : 5000),
                  .head_dim = 2};
    Case call = with_unit_values(random, n);
    call.scale = random.pick({0.0, 0.1, 1.0});
    call.bias = tempting_bias(random, n, call.tolerance);
    call.causal = random.chance(0.5);
    if (random.chance(0.2)) call.window.left = random.between(0, n.key_len);
    if (random.chance(0.2)) call.sinks = Tensor(DType::float32, {n.heads}, random.normal());
    SkipReport report;
    call.report = &report;
    const Result skipped = call.run(&serial_executor());
    call.report = &all;
    Threads threads(4);
    ASSERT_TRUE(same_bits(call.run(&threads), skipped)) << "seed " << seed;
    ASSERT_LE(report.bound, call.tolerance) << "seed " << seed;
    call.tolerance = 0;
    const Result exact = call.run();
    ASSERT_TRUE(near(skipped.out, exact.out, report.bound + 1e-5))
        << "seed " << seed << ": " << call;
    ASSERT_TRUE(near(skipped.lse, exact.lse, 1e-5)) << "seed " << seed;
  }
  EXPECT_GT(all.skipped, light() ? 0 : all.tiles / 5);
}

TEST_P(Tolerance, SkipsAllButTheFirstAndNearestTilesOfAHeadThatReadsThose) {
  for (const int64_t queries : {1, 300}) {
    Case call = uniform_inputs({.query_len = queries, .key_len = 2560, .head_dim = 1});
    call.causal = true;
    call.alibi_slopes = Tensor(DType::float32, {1}, 0.5);
    call.tolerance = 1e-3;
    SkipReport report;
    call.report = &report;
    call.v.set({0, 0, 1000, 0}, nan);
    EXPECT_NEAR(call.run().out.back(), 2560 - 1 / (std::exp(0.5) - 1), 1e-2);
    EXPECT_GT(report.skipped, 0.9 * static_cast<double>(report.tiles));
  }
}

TEST(Tolerances, AreRefusedOutOfRangeOrWithGradients) {
  Random random(0);
  Case call = uniform_inputs({});
  call.tolerance = 1;
  EXPECT_EQ(refusal([&] { call.run(); }),
            "attention: tolerance is 1, expected at least 0 and less than 1");
  call.tolerance = 0.5;
  call.add_normal_gradients(random);
  EXPECT_EQ(refusal([&] { call.run(); }),
            "attention_backward: tolerance is 0.5, expected 0: skipping has no gradients");
}

}  // namespace
}  // namespace regard::test
