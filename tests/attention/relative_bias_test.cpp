#include "support/bound.h"
#include "support/errors.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_KERNEL(RelativeBiases);

TEST_P(RelativeBiases, RandomCasesHoldTheBoundWithTheirGradients) {
  for (int seed = 0; seed < cases(24); ++seed) {
    Random random(seed);
    Case call = random_case(random, light() ? 80 : 250);
    call.add_relative_bias(random);
    call.relative_bias = call.relative_bias->scrambled(random);
    std::vector<Case> calls;
    std::vector<Result> results;
    do {  // The table's gradient has few numbers, so one draw may be too small a sample.
      call.add_normal_gradients(random);
      results.push_back(calls.emplace_back(call).run());
    } while (calls.size() < 8 && (calls.size() > 1 || !matches_reference(call, results[0])));
    EXPECT_TRUE(matches_reference(calls, results)) << ", seed " << seed;
  }
}

TEST_P(RelativeBiases, TheGradientHasTheSameBitsOnOneTwoAndSevenThreads) {
  Random random(1);
  Case call = normal_inputs(
      random, {.batch = 2, .heads = 4, .kv_heads = 2, .query_len = 600, .key_len = 300});
  call.relative_bias = Tensor(DType::float32, {41}, [&] { return random.normal(); });
  call.add_normal_gradients(random);
  const Result alone = call.run(&serial_executor());
  for (const int count : {2, 7}) {
    Threads threads(count);
    EXPECT_TRUE(same_bits(call.run(&threads), alone));
  }
}

TEST(RelativeBiasErrors, ATableNeedsAMiddle) {
  Case call = uniform_inputs({});
  call.relative_bias = Tensor(DType::float32, {1, 4});
  EXPECT_EQ(refusal([&] { call.run(); }),
            "attention: relative_bias has shape (1, 4), expected (..., H, 2R + 1)");
}

}  // namespace
}  // namespace regard::test
