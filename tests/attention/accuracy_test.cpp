#include "support/bound.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Accuracy);

TEST_P(Accuracy, RandomOptionsMatchTheReference) {
  for (int seed = 0; seed < cases(300); ++seed) {
    Random random(seed);
    const Case call = random_case(random, light_effort() ? 140 : 260);
    EXPECT_TRUE(matches_reference(call, call.run(nullptr, &random))) << ", seed " << seed;
  }
}

/// Every target's vector, strip and tile sizes, and their neighbours.
std::vector<int64_t> edges(bool light) {
  std::vector<int64_t> lengths;
  for (const int64_t edge :
       light ? std::vector{16, 64} : std::vector{2, 8, 16, 24, 32, 48, 64, 128, 192}) {
    lengths.insert(lengths.end(), {edge - 1, edge, edge + 1});
  }
  return lengths;
}

TEST_P(Accuracy, LengthsAroundEveryTileEdge) {
  Random random(1);
  int turn = 0;
  for (const int64_t query_len : edges(light_effort())) {
    for (const int64_t key_len : edges(light())) {
      Case call = normal_inputs(random, {.query_len = query_len, .key_len = key_len},
                                floating_types[random.between(0, 3)]);
      call.causal = ++turn % 2 == 0;
      EXPECT_TRUE(matches_reference(call, call.run()));
    }
  }
}

TEST_P(Accuracy, LengthsAroundABlockEdge) {
  Random random(2);
  const int64_t block = int64_t{16} * kernels().strip_rows;
  for (const int64_t query_len : {block - 1, block, block + 1}) {
    const Case call = normal_inputs(random, {.query_len = query_len, .key_len = 5});
    EXPECT_TRUE(matches_reference(call, call.run(&serial_executor())));
  }
}

TEST_P(Accuracy, HeadSizesAroundEveryEdge) {
  Random random(3);
  for (const int64_t size : edges(light_effort())) {
    for (const DType dtype : floating_types) {
      const Case call = normal_inputs(
          random, {.query_len = 19, .key_len = 13, .head_dim = size, .value_dim = size + 2}, dtype);
      EXPECT_TRUE(matches_reference(call, call.run()));
    }
  }
}

TEST_P(Accuracy, TheLargestHeadSize) {
  Random random(4);
  for (const DType dtype : floating_types) {
    const Case call = normal_inputs(
        random, {.query_len = light() ? 2 : 30, .key_len = light() ? 3 : 70, .head_dim = 4096},
        dtype);
    EXPECT_TRUE(matches_reference(call, call.run()));
  }
}

TEST_P(Accuracy, MoreHeadsInAGroupThanRowsInAStrip) {
  Random random(5);
  Case call = normal_inputs(random, {.heads = 71, .query_len = 3, .key_len = 70});
  call.causal = true;
  call.mask = Tensor(DType::boolean, {71, 1, 70}, [&] { return random.chance(0.7); });
  EXPECT_TRUE(matches_reference(call, call.run()));
}

TEST_P(Accuracy, KeysOverSeveralChunks) {
  Random random(7);
  Case call = normal_inputs(random, {.heads = light() ? 1 : 7, .query_len = 5, .key_len = 6200});
  call.sinks = Tensor(DType::float32, {1}, 5);
  // Row i sees no key of chunk i.
  call.mask = Tensor(DType::boolean, {5, 6200}, [flat = -1]() mutable {
    ++flat;
    return flat % 6200 / 2048 != flat / 6200;
  });
  EXPECT_TRUE(matches_reference(call, call.run()));
}

TEST_P(Accuracy, ScoresThatRiseTileAfterTile) {
  Random random(6);
  Case call = normal_inputs(random, {.query_len = 9, .key_len = 400});
  double bias = 0;
  call.bias = Tensor(DType::float32, {400}, [&] { return bias += 0.75; });
  EXPECT_TRUE(matches_reference(call, call.run()));
}

}  // namespace
}  // namespace regard::test
