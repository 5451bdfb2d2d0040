// Few queries against many keys: the decode kernels, and keys that are split between workers.
#include "support/bound.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Decode);

Case random_decoding(Random& random, bool light) {
  Sizes sizes{.batch = random.pick({1, 1, 2}), .kv_heads = random.pick({1, 1, 2, 3})};
  sizes.heads = sizes.kv_heads * random.pick({1, 2, 3, 4, 7});
  sizes.query_len = light ? 1 : random.pick({1, 1, 1, 2, 5});
  sizes.key_len = random.between(1, light ? 700 : random.pick({200, 1500, 2600}));
  sizes.head_dim = light ? random.pick({16, 5}) : random.pick({16, 16, 32, 80, 7, 40});
  sizes.value_dim = light || random.chance(0.6) ? sizes.head_dim : random.pick({16, 48, 96, 9});
  Case call = random_case(random, sizes);
  if (random.chance(0.15)) call.dropout = 0.25;
  return call;
}

TEST_P(Decode, RandomOptionsMatchTheReferenceOnAnyNumberOfThreads) {
  Threads two(2);
  Threads seven(7);
  for (int seed = 0; seed < cases(90); ++seed) {
    Random random(seed);
    const Case call = random_decoding(random, light());
    const Result alone = call.run(&serial_executor(), &random);
    EXPECT_TRUE(matches_reference(call, alone)) << ", seed " << seed;
    EXPECT_TRUE(same_bits(call.run(&two), alone)) << call << ", seed " << seed;
    EXPECT_TRUE(same_bits(call.run(&seven), alone)) << call << ", seed " << seed;
  }
}

TEST_P(Decode, EveryNumberOfRowsUpToAStrip) {
  Random random(1);
  for (int rows = 1; rows <= kernels().decode.most_rows + 1; ++rows) {
    Case call = normal_inputs(
        random,
        {.query_len = rows, .key_len = 70, .head_dim = 16, .value_dim = 16 * (1 + rows % 7)},
        floating_types[rows % 3]);
    call.causal = true;
    EXPECT_TRUE(matches_reference(call, call.run()));
  }
}

TEST_P(Decode, OneLongHeadUsesAllWorkersForTheSameBits) {
  Random random(2);
  // The second is too many rows for the decode kernels.
  for (const int64_t heads : {4, 40}) {
    if (light() && heads > 4) break;
    Case call = normal_inputs(random, {.heads = heads, .key_len = 14400});
    call.sinks = Tensor(DType::float32, {heads}, 8);
    // Whole chunks are hidden, the first among them.
    call.mask =
        Tensor(DType::boolean, {14400}, [key = -1]() mutable { return ++key / 2048 % 3 != 0; });
    Threads seven(7);
    const Result result = call.run(&seven);
    EXPECT_EQ(seven.most_used(), 7);
    EXPECT_TRUE(same_bits(result, call.run(&serial_executor())));
    EXPECT_TRUE(matches_reference(call, result));
  }
}

TEST(DecodeChunks, DoNotDependOnPadding) {
  Random random(5);
  Case padded = normal_inputs(random, {.key_len = 71000, .head_dim = 1, .value_dim = 4});
  Threads threads(3);
  for (const int64_t length : {3000, 70000}) {
    padded.key_lengths = Tensor(DType::int64, {1}, static_cast<double>(length));
    const Case cut{
        .q = padded.q, .k = padded.k.narrowed(2, 0, length), .v = padded.v.narrowed(2, 0, length)};
    EXPECT_TRUE(same_bits(padded.run(&threads), cut.run(&serial_executor())));
  }
}

TEST_P(Decode, InterleavedHeadsGiveTheBitsOfSeparateOnes) {
  Random random(3);
  const int64_t heads = light() ? 3 : 19;  // More than a block holds.
  Case call =
      normal_inputs(random, {.heads = heads, .kv_heads = heads, .key_len = 1100, .head_dim = 16},
                    DType::bfloat16);
  call.mask = Tensor(DType::boolean, {heads, 1, 1100}, [flat = -1]() mutable {
    ++flat;
    return flat % 1100 > flat / 1100 * 70;  // Each head has its own first key, or none.
  });
  const Result separate = call.run();
  for (Tensor* tensor : {&call.k, &call.v}) {
    const Tensor tokens_first = tensor->transposed(1, 2);
    *tensor = Tensor(tensor->dtype(), tokens_first.shape(), tokens_first.values()).transposed(1, 2);
  }
  Threads three(3);
  EXPECT_TRUE(same_bits(call.run(&three), separate));
  EXPECT_TRUE(same_bits(call.run(&serial_executor()), separate));
}

TEST_P(Decode, NaNCrossesChunksOnlyWhereItIsVisible) {
  Case call = uniform_inputs({.query_len = 2, .key_len = 4000, .head_dim = 16});
  call.v.set({0, 0, 700, 0}, nan);
  call.mask = Tensor(DType::boolean, {2, 4000}, 1);
  call.mask->set({0, 700}, 0);
  Threads threads(4);
  EXPECT_TRUE(near(first_column(call.run(&threads).out, 16),
                   {(4000.0 * 4001 / 2 - 701) / 3999, nan}, 1e-3));
}

TEST_P(Decode, TheBackwardPassSeesTheSameScores) {
  // Scores this large differ by whole units if they are summed in another order.
  Random random(4);
  Case call = normal_inputs(random, {.heads = 2, .key_len = 40, .head_dim = 64});
  call.scale = 1e7;
  call.d_out = Tensor(DType::float32, {1, 2, 1, 64}, 1);
  double weights = 0;
  for (const double weight : first_column(call.run().d_v, 64)) weights += weight;
  EXPECT_EQ(weights, 2);
}

TEST_P(Decode, ALoneRowOfFloat32HasTheBitsOfTheKernelForOtherTypes) {
  for (int seed = 0; seed < cases(40); ++seed) {
    Random random(seed);
    const Sizes n{.key_len = random.between(1, 200), .head_dim = random.between(1, 150)};
    Case call = normal_inputs(random, n, DType::float16);
    call.q = Tensor(DType::float32, call.q.shape(), call.q.values());
    call.window.left = random.between(0, 300);
    const Result narrow = call.run();
    for (Tensor* rows : {&call.k, &call.v})
      *rows = Tensor(DType::float32, rows->shape(), rows->values());
    ASSERT_TRUE(same_bits(call.run(), narrow)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace regard::test
