#include <sys/mman.h>

#include "cuda/machine.h"
#include "support/case.h"
#include "support/errors.h"

namespace regard::test {
namespace {

TEST(GpuRefusals, WhatIsNotCoveredIsNamedBeforeAnyLaunch) {
  TestGpu gpu;
  const auto expect = [&](const char* words, void (*change)(Case&)) {
    Case call = uniform_inputs({}, DType::float16);
    change(call);
    const std::string message = refusal([&] { call.run(&gpu); });
    EXPECT_NE(message.find(words), std::string::npos) << message;
  };
  expect("expected bfloat16 or float16 on a GPU", [](Case& call) { call = uniform_inputs({}); });
  expect("head size of q is 257",
         [](Case& call) { call = uniform_inputs({.head_dim = 257}, DType::float16); });
  expect("tolerance was given, expected none on a GPU", [](Case& call) { call.tolerance = 0.1; });
  expect("bias has type float64", [](Case& call) { call.bias = Tensor(DType::float64, {1}); });
  expect("blocks is on the host", [](Case& call) { call.blocks = BlockMask::prefix({1}, 0); });
  expect("k has a last stride of 2", [](Case& call) {
    call.k = Tensor(DType::float16, {1, 1, 8, 2}).transposed(2, 3).narrowed(2, 0, 1);
  });
  expect("is on device 0, expected the host",
         [](Case& call) { call.w = Tensor(DType::float16, {8}); });
  EXPECT_TRUE(gpu.launched.empty());
}

TEST(GpuRefusals, AllViewsAreWhereTheCallRuns) {
  TestGpu gpu;
  const Tensor x(DType::float16, {1, 8});
  const View there = on_gpu(x);
  EXPECT_EQ(refusal([&] { attention(there, there, there, there); }),
            "attention: q is on device 0, expected the host, where the call runs");
  EXPECT_EQ(refusal([&] { attention(there, x, there, there, {.executor = &gpu}); }),
            "attention: k is on the host, expected device 0, where the call runs");
}

TEST(GpuRefusals, TheHostReadsNoDeviceMemory) {
  void* page = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto view = [&](DType dtype, const Dims& shape) { return View(page, dtype, shape).on(0); };
  const View x = view(DType::float16, {2, 1, 4, 8});
  const View packed = view(DType::float16, {8, 1, 8});
  const View each = view(DType::int32, {2});
  const View offsets = view(DType::int32, {3});
  TestGpu gpu;
  gpu.runs_kernels = false;
  attention(x, x, x, x, {.query_offset = ConstView(each), .key_lengths = each, .executor = &gpu});
  attention_varlen(packed, packed, packed, offsets, offsets, packed, {.executor = &gpu});
  attention_paged(x, {x, x, view(DType::int32, {2, 1}), each}, x, {.executor = &gpu});
  EXPECT_EQ(gpu.launched.size(), 6);
  munmap(page, 4096);
}

TEST(GpuRefusals, WrongIntegersStopTheDeviceBeforeAttentionRuns) {
  TestGpu gpu;
  const Tensor x(DType::float16, {2, 1, 4, 8}, 1);
  const Tensor out(DType::float16, {2, 1, 4, 8}, 77);
  const Tensor packed(DType::float16, {8, 1, 8});
  const auto integers = [](const Values& values) {
    return Tensor(DType::int32, {std::ssize(values)}, values);
  };
  const auto paged = [&](double id, double length) {
    const Tensor table(DType::int64, {2, 1}, {0, id});
    return refusal<DeviceAssertion>([&] {
      attention_paged(on_gpu(x),
                      {on_gpu(x), on_gpu(x), on_gpu(table), on_gpu(integers({4, length}))},
                      on_gpu(out), {.executor = &gpu});
    });
  };
  EXPECT_TRUE(paged(2, 1).starts_with("table has an id"));
  EXPECT_TRUE(paged(1, 5).starts_with("lengths must"));
  EXPECT_TRUE(refusal<DeviceAssertion>([&] {
                attention(on_gpu(x), on_gpu(x), on_gpu(x), on_gpu(out),
                          {.key_lengths = on_gpu(integers({4, 5})), .executor = &gpu});
              }).starts_with("key_lengths"));
  EXPECT_EQ(out.values(), Values(64, 77));
  for (const Values& offsets : {Values{1, 2, 8}, Values{0, 5, 4}, Values{0, 5, 9}}) {
    EXPECT_TRUE(refusal<DeviceAssertion>([&] {
                  attention_varlen(on_gpu(packed), on_gpu(packed), on_gpu(packed),
                                   on_gpu(integers({0, 4, 8})), on_gpu(integers(offsets)),
                                   on_gpu(Tensor(DType::float16, packed.shape())),
                                   {.executor = &gpu});
                }).starts_with("k_offsets"));
  }
  EXPECT_EQ(paged(2, 0), "no error");  // An id past the length is not read.
}

}  // namespace
}  // namespace regard::test
