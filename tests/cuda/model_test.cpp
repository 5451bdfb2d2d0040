// The software model must notice the mistakes that a GPU would punish.
#include "cuda/machine.h"
#include "support/bound.h"

namespace regard::test {
namespace {

/// It comes to every barrier and wait.
Case call_with_everything() {
  Random random(1);
  Case call = normal_inputs(random, {.heads = 2, .query_len = 40, .key_len = 130}, DType::float16);
  call.causal = true;
  call.bias = Tensor(DType::float32, {40, 130}, [&] { return random.normal(); });
  call.bias->narrowed(1, 70, 1).assign(Values(40, -inf));
  call.k.set({70, 0}, nan);
  call.v.set({70, 0}, nan);
  call.sinks = Tensor(DType::float32, {2}, 1);
  call.add_normal_gradients(random);
  return call;
}

TEST(GpuModel, NoticesEachMissingBarrierAndWait) {
  std::vector calls{call_with_everything()};
  TestGpu whole;
  ASSERT_TRUE(matches_reference(calls[0], calls[0].run(&whole)));
  ASSERT_GE(whole.sites.size(), 20);
  Random random(2);
  for (const int64_t width : {64, 256}) {  // Some matter only with other variants.
    calls.push_back(normal_inputs(random, {.key_len = 128, .head_dim = width}, DType::float16));
    calls.back().add_normal_gradients(random);
  }
  for (const std::string& site : whole.sites) {
    TestGpu gpu;
    gpu.planted.missing = site;
    EXPECT_THROW(std::ranges::for_each(calls, [&](const Case& call) { call.run(&gpu); }),
                 KernelMistake)
        << site;
  }
}

TEST(GpuModel, AWrongFragmentIndexMissesTheBound) {
  const Case call = call_with_everything();
  TestGpu gpu;
  gpu.planted.wrong_fragment = true;
  EXPECT_FALSE(matches_reference(call, call.run(&gpu)));
}

TEST(GpuModel, CountsBankConflicts) {
  const auto conflicts = [](int stride, int bytes) {
    int addresses[32];
    for (int lane = 0; lane < 32; ++lane) addresses[lane] = lane * stride;
    return SharedMemory::conflicts(addresses, bytes);
  };
  EXPECT_EQ(conflicts(0, 4), 0);
  EXPECT_EQ(conflicts(4, 4), 0);
  EXPECT_EQ(conflicts(8, 4), 1);
  EXPECT_EQ(conflicts(144, 16), 0);
  EXPECT_EQ(conflicts(128, 16), 4 * 7);  // Rows of a tile without its swizzle.
}

TEST(GpuModel, RefusesToReadWhatNothingWrote) {
  SharedMemory memory(128);
  EXPECT_THROW(memory.read(0, 0, 4), KernelMistake);
  EXPECT_THROW(memory.write(0, 128, 4), KernelMistake);
}

}  // namespace
}  // namespace regard::test
