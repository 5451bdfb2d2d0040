#include "regard/positions.h"

#include <cmath>

#include "support/case.h"
#include "support/errors.h"
#include "support/targets.h"

namespace regard::test {
namespace {

Values turned(const Tensor& x, const Tensor& positions, const RopeOptions& options = {}) {
  const Tensor out(x.dtype(), x.shape(), 77);
  rope(x, positions, out, options);
  return out.values();
}

ON_EVERY_TARGET(Rope);

TEST_P(Rope, BothPairings) {
  const Tensor x(DType::float32, {4}, {1, 2, 3, 4});
  const Tensor one(DType::int32, {}, 1);
  EXPECT_TRUE(near(turned(x, one), {-1.9841, 1.9599, 2.4624, 4.0198}, 1e-4));
  EXPECT_TRUE(near(turned(x, one, {.interleaved = true}), {-1.1426, 1.9221, 2.9599, 4.0298}, 1e-4));
}

TEST_P(Rope, MatchesTheFormulaInAnyLayoutAndAtFarPositions) {
  for (const auto& [dtype, tolerance] : {std::pair{DType::float64, 1e-9},
                                         {DType::float32, 1e-6},
                                         {DType::float16, 2e-3},
                                         {DType::bfloat16, 2e-2}}) {
    Random random(1);
    const Tensor x =
        Tensor(dtype, {2, 3, 40, 23}, [&] { return random.normal(); }).scrambled(random);
    const Tensor positions(DType::int64, {2, 1, 40},
                           [&] { return static_cast<double>(random.between(-9, 1000000)); });
    Values expected = x.values();
    for (int64_t row = 0; row < int64_t{2} * 3 * 40; ++row) {
      for (int pair = 0; pair < 10; ++pair) {
        const double angle = positions.at({row / 120, 0, row % 40}) / std::pow(500, pair / 10.0);
        double& a = expected[row * 23 + pair];
        double& b = expected[row * 23 + 10 + pair];
        std::tie(a, b) = std::pair(a * std::cos(angle) - b * std::sin(angle),
                                   a * std::sin(angle) + b * std::cos(angle));
      }
    }
    const Values before = x.values();
    rope(x, positions, x, {.base = 500, .dims = 20});
    EXPECT_TRUE(near(x.values(), expected, tolerance));
    EXPECT_TRUE(near(turned(x, positions, {.base = 500, .dims = 20, .inverse = true}), before,
                     2 * tolerance));
  }
}

TEST_P(Rope, TakesTables) {
  const Tensor x(DType::float32, {2, 3}, {1, 2, 3, 1, 2, 3});
  const Tensor cos(DType::float64, {3, 1}, {9, 0, 2});
  const Tensor sin(DType::float64, {3, 1}, {9, 1, 0});
  EXPECT_TRUE(near(turned(x, Tensor(DType::int32, {2}, {2, 1}), {.cos = cos, .sin = sin}),
                   {2, 4, 3, -2, 1, 3}));
}

TEST(RopeRefusal, NamesTheArgument) {
  const Tensor x(DType::float32, {2, 2, 3, 4});
  const Tensor table(DType::float32, {3, 2});
  const auto refused = [&](const Tensor& positions, const RopeOptions& options) {
    return refusal([&] { turned(x, positions, options); });
  };
  const Tensor threes(DType::int32, {3}, 3);
  EXPECT_EQ(refused(threes, {.dims = 3}),
            "rope: dims is 3, expected an even number up to the head size, 4");
  EXPECT_NE(refused(Tensor(DType::int32, {2, 1}), {}), "no error");
  EXPECT_EQ(refused(threes, {.base = 0}), "rope: base is 0, expected a positive number");
  EXPECT_EQ(refused(threes, {.cos = table}),
            "rope: sin is missing, expected both tables or neither");
  EXPECT_EQ(refused(threes, {.cos = table, .sin = table}),
            "rope: a position in the tables is 3, expected 0 to 2");
  EXPECT_EQ(refused(Tensor(DType::int32, {2, 3}), {}),
            "rope: positions has shape (2, 3), expected (L,) or one axis for each of (2, 2, 3), "
            "such as (B, 1, L)");
}

TEST(AlibiSlopes, OfTwelveHeads) {
  const Tensor slopes(DType::float64, {12});
  alibi_slopes(slopes);
  Values exponents;
  for (const double slope : slopes.values()) exponents.push_back(-std::log2(slope));
  EXPECT_TRUE(near(exponents, {1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5}));
}

TEST(Sinusoidal, AlternatesSinesAndCosines) {
  const Tensor table(DType::float32, {2, 4});
  sinusoidal(table);
  EXPECT_TRUE(
      near(table.values(), {0, 1, 0, 1, std::sin(1), std::cos(1), std::sin(0.01), std::cos(0.01)}));
}

}  // namespace
}  // namespace regard::test
