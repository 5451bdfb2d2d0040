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

bool same_bits(const Result& first, const Result& second) {
  return identical(first.out, second.out) && identical(first.lse, second.lse);
}

ON_EVERY_TARGET(SameBits);

TEST_P(SameBits, OnOneTwoAndSevenThreads) {
  Threads two(2);
  Threads seven(7);
  Backwards backwards;
  for (int seed = 0; seed < cases(60); ++seed) {
    Random random(seed);
    Case call = random_case(random, light() ? 140 : 500);
    if (seed == 0)
      call = normal_inputs(random, {.heads = 4, .query_len = 130, .key_len = 130, .head_dim = 24});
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
    const Case call = random_case(random, light() ? 140 : 300);
    Result joined;
    for (int64_t sequence = 0; sequence < call.sizes().batch; ++sequence) {
      const Result one = call.only(sequence).run();
      joined.out.insert(joined.out.end(), one.out.begin(), one.out.end());
      joined.lse.insert(joined.lse.end(), one.lse.begin(), one.lse.end());
    }
    EXPECT_TRUE(same_bits(call.run(), joined)) << call << ", seed " << seed;
  }
}

TEST_P(SameBits, InAnyMemoryLayout) {
  for (int seed = 0; seed < cases(100); ++seed) {
    Random random(seed);
    Case call = random_case(random, 140);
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
