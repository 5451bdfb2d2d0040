#include "support/case.h"
#include "support/errors.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Blocks);

/// A mask, and its definition in terms of (sequence, head, position, key).
struct Defined {
  BlockMask mask;
  std::function<bool(int64_t, int64_t, int64_t, int64_t)> sees;
};

Defined random_simple_mask(Random& random, const Sizes& n, bool per_head) {
  const Lengths lengths{n.query_len, n.key_len};
  const int64_t a = random.between(1, random.pick({4, 70, 200}));
  const int64_t b = random.pick<int64_t>({1, 2, 16, 64, random.between(1, 100)});
  const int64_t token = random.between(0, n.key_len - 1);
  switch (random.between(0, n.query_len == n.key_len ? 5 : 4)) {
    case 0: {
      const int64_t tokens[] = {token, 0};
      return {BlockMask::window(lengths, {a, b - 1}, tokens), [=](auto, auto, auto p, auto j) {
                return (p - a <= j && j < p + b) || p == token || j == token || p == 0 || j == 0;
              }};
    }
    case 1:
      return {BlockMask::strided(lengths, a, b), [=](auto, auto, auto p, auto j) {
                return ((p + 1000 * a * b) / b - j / b) % a == 0;
              }};
    case 2:
      return {BlockMask::prefix(lengths, token),
              [=](auto, auto, auto p, auto j) { return j <= p || j < token; }};
    case 3: {
      const Tensor blocks = Tensor(DType::boolean,
                                   {n.batch, per_head ? n.heads : 1, ceil_div(n.query_len, b),
                                    ceil_div(n.key_len, b)},
                                   [&] { return random.chance(0.4); })
                                .scrambled(random);
      return {BlockMask::from_blocks(lengths, blocks, b), [=](auto s, auto h, auto p, auto j) {
                return blocks.at({s, h, (p - n.key_len + n.query_len) / b, j / b}) != 0;
              }};
    }
    case 4: {
      const auto fill = [=](int64_t query, int64_t key, const View& visible) {
        for (int64_t at = 0; at < element_count(visible.shape()); ++at) {
          static_cast<bool*>(visible.data())[at] =
              query + at / visible.shape()[1] < a + key + at % visible.shape()[1];
        }
      };
      return {BlockMask::from_predicate(lengths, fill),
              [=](auto, auto, auto p, auto j) { return p - n.key_len + n.query_len < a + j; }};
    }
    default: {
      int64_t count = 0;
      const Tensor ids(DType::int32, {n.batch, n.key_len}, [&] { return count++ / a % 5; });
      return {BlockMask::documents(ids),
              [=](auto s, auto, auto p, auto j) { return ids.at({s, p}) == ids.at({s, j}); }};
    }
  }
}

Defined random_mask(Random& random, const Sizes& n) {
  const int kind = static_cast<int>(random.between(0, 3));
  const Defined first = random_simple_mask(random, n, kind != 0);
  const Defined second = random_simple_mask(random, n, kind != 0);
  std::vector<BlockMask> heads(n.heads, second.mask);
  heads[0] = first.mask;
  const BlockMask masks[] = {kind == 0 ? BlockMask::stack(heads) : first.mask, first.mask,
                             first.mask & second.mask, first.mask | second.mask};
  return {masks[kind], [=](int64_t s, int64_t h, int64_t p, int64_t j) {
            const bool x = first.sees(s, h, p, j);
            const bool y = second.sees(s, h, p, j);
            return std::array{h == 0 ? x : y, x, x && y, x || y}[kind];
          }};
}

TEST_P(Blocks, GiveTheBitsOfTheDenseMaskThatDefinesThem) {
  for (int seed = 0; seed < cases(60); ++seed) {
    Random random(seed);
    Case call = random_training_case(random, light() ? 140 : 260);
    const Sizes n = call.sizes();
    const Defined defined = random_mask(random, n);
    const Dims shape = defined.mask.shape();
    int64_t next = 0;
    call.mask = Tensor(DType::boolean, shape, [&] {
      const int64_t row = next / n.key_len;
      return defined.sees(row / n.query_len / shape[1], row / n.query_len % shape[1],
                          row % n.query_len + n.key_len - n.query_len, next++ % n.key_len);
    });
    const Tensor dense(DType::boolean, shape);
    defined.mask.read(dense);
    ASSERT_TRUE(near(dense.values(), call.mask->values())) << "seed " << seed;

    const Result expected = call.run();
    call.mask.reset();
    call.blocks = defined.mask;
    Threads threads(3);
    ASSERT_TRUE(same_bits(call.run(&threads), expected)) << "seed " << seed << ": " << call;
  }
}

TEST(BlockMasks, OfAMillionTokensHaveOnlyTheirVisibleBlocks) {
  const int64_t length = light_effort() ? 1 << 14 : 1 << 20;
  const BlockMask mask = BlockMask::window({length}, {1023, 0}) & BlockMask::prefix({length}, 0);
  const double tiles = static_cast<double>(length) / 64;
  EXPECT_DOUBLE_EQ(mask.density(), (17 * tiles - 136) / tiles / tiles);
}

TEST(BlockMasks, OfAnotherShapeAreRefused) {
  Case call = uniform_inputs({.query_len = 5, .key_len = 5});
  call.blocks = BlockMask::prefix({6}, 2);
  EXPECT_EQ(refusal([&] { call.run(); }),
            "attention: blocks has shape (1, 1, 6, 6), expected (B, H, Lq, Lk) = (1, 1, 5, 5), "
            "where B and H may be 1");
  EXPECT_NE(refusal([&] { return *call.blocks | BlockMask::prefix({5}, 2); }), "no error");
}

}  // namespace
}  // namespace regard::test
