#include "support/case.h"
#include "support/targets.h"

namespace regard::test {
namespace {

/// Runs the workers one after another, last first.
class Backwards final : public Executor {
 public:
  int worker_count() const override { return 5; }
  void run(int workers, Job job, void* context) override {
    while (workers > 0) job(context, --workers);
  }
};

ON_EVERY_TARGET(SameBits);

TEST_P(SameBits, OnOneTwoAndSevenThreads) {
  Threads two(2);
  Threads seven(7);
  Backwards backwards;
  for (int seed = 0; seed < cases(60); ++seed) {
    Random random(seed);
    Case call = random_training_case(random, light() ? 140 : 500);
    if (seed < 3) {  // One long sequence, with one KV head.
      call = normal_inputs(random, {.heads = 32, .query_len = 230, .key_len = 70, .head_dim = 2},
                           floating_types[seed]);
      call.add_normal_gradients(random);
      call.bias = Tensor(DType::float32, seed == 1 ? Dims{1} : Dims{230, 70},
                         [&] { return random.normal(); });
    }
    const Result expected = call.run(&serial_executor());
    for (Executor* executor :
         std::initializer_list<Executor*>{&two, &seven, &backwards, &default_executor()}) {
      EXPECT_TRUE(same_bits(call.run(executor), expected)) << call << ", seed " << seed;
    }
  }
  EXPECT_EQ(seven.most_used(), 7);
}

TEST_P(SameBits, AloneOrInABatch) {
  for (int seed = 0; seed < cases(100); ++seed) {
    Random random(seed);
    Case call = random_training_case(random, light() ? 140 : 300);
    call.dropout = 0;  // Its draws depend on the sequence's index.
    Result joined;
    for (int64_t sequence = 0; sequence < call.sizes().batch; ++sequence) {
      joined.append(call.only(sequence).run());
    }
    Result whole = call.run();
    for (const auto field : {&Result::d_bias, &Result::d_sinks, &Result::d_w}) {
      whole.*field = joined.*field;  // Sums over the batch.
    }
    EXPECT_TRUE(same_bits(whole, joined)) << call << ", seed " << seed;
  }
}

TEST_P(SameBits, InAnyMemoryLayout) {
  for (int seed = 0; seed < cases(100); ++seed) {
    Random random(seed);
    Case call = random_training_case(random, 140);
    const Result expected = call.run(nullptr, &random);
    const auto make_contiguous = [](Tensor& tensor) {
      tensor = Tensor(tensor.dtype(), tensor.shape(), tensor.values());
    };
    for (Tensor* tensor : {&call.q, &call.k, &call.v}) make_contiguous(*tensor);
    if (call.mask) make_contiguous(*call.mask);
    if (call.bias) make_contiguous(*call.bias);
    EXPECT_TRUE(same_bits(call.run(), expected)) << call << ", seed " << seed;
  }
}

}  // namespace
}  // namespace regard::test
