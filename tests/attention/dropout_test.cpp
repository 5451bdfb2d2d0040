#include <algorithm>
#include <cmath>
#include <set>

#include "support/reference.h"
#include "support/targets.h"

namespace regard::test {
namespace {

/// q = k = 0 and V = I, so that the output is the matrix of weights.
Case weights_as_output(int64_t batch, int64_t heads, int64_t length, double dropout) {
  Case call = uniform_inputs({.batch = batch,
                              .heads = heads,
                              .kv_heads = heads,
                              .query_len = length,
                              .key_len = length,
                              .head_dim = 1,
                              .value_dim = length});
  call.v = Tensor(DType::float32, {1, 1, length, length}, [=, flat = int64_t{0}]() mutable {
             return flat++ % (length + 1) == 0;
           }).expanded({batch, heads, length, length});
  call.dropout = dropout;
  call.seed = 0x123456789abcdef0;
  return call;
}

TEST(Philox, GivesThePublishedAnswers) {
  using Words = std::array<std::uint32_t, 4>;
  EXPECT_EQ(philox({0, 0, 0, 0}, 0), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

ON_EVERY_TARGET(Dropout);

TEST_P(Dropout, EveryRowHeadSequenceAndSeedHasItsOwnDraws) {
  Case call = weights_as_output(2, 2, 64, 0.5);
  std::set<Values> rows;
  for (const std::uint64_t seed : {0ULL, 1ULL, 1ULL << 32}) {
    call.seed = seed;
    const Values out = call.run().out;
    EXPECT_EQ(out, reference(call).out);
    EXPECT_EQ(std::ranges::count(out, 0) + std::ranges::count(out, 1 / 32.0), std::ssize(out));
    for (auto row = out.begin(); row != out.end(); row += 64) rows.emplace(row, row + 64);
  }
  EXPECT_EQ(rows.size(), 3U * 2 * 2 * 64);
}

TEST_P(Dropout, ClearsTheShareAskedFor) {
  for (const double share : {0.0, 0.1, 0.9, 1.0}) {
    const Values out = weights_as_output(1, 2, 128, share).run().out;
    const auto count = static_cast<double>(out.size());
    EXPECT_NEAR(static_cast<double>(std::ranges::count(out, 0)) / count, share,
                4 * std::sqrt(share * (1 - share) / count));
  }
}

TEST_P(Dropout, TheBackwardPassMakesTheSameDraws) {
  Case call = weights_as_output(1, 2, 64, 0.5);
  call.d_out = call.v;
  const Result result = call.run();  // dV = outᵀ·dO, and dO = I.
  EXPECT_EQ(Tensor(DType::float32, {2, 64, 64}, result.d_v).transposed(1, 2).values(), result.out);
}

TEST_P(Dropout, DoesNotRepeatAfterTwoToThe32Draws) {
  // With 2^30 keys, rows 0 and 4 lie 2^32 draws apart. Each row sees just the key at its position.
  constexpr int64_t length = int64_t{1} << 30;
  const Tensor q(DType::float32, {5, 1});
  const Tensor ones = Tensor(DType::float32, {1, 1}, 1).expanded({length, 1});
  const Tensor out(DType::float32, {5, 1});
  for (int64_t key = length - 64; key < length; ++key) {
    attention(
        q, ones, ones, out,
        {.window = {.left = 0, .right = 0}, .query_offset = key - 4, .dropout = 0.5, .seed = 7});
    for (std::uint32_t row = 0; row < 5; ++row) {
      const auto column = static_cast<std::uint32_t>(key - 4 + row);
      const std::uint32_t draw =
          philox({column / 8, row, 0, 0}, 7)[column % 8 / 2] >> (column % 2 * 16) & 0xffff;
      ASSERT_EQ(out.at({row, 0}), draw < 0x8000 ? 0 : 2);
    }
  }
}

}  // namespace
}  // namespace regard::test
