#include "cuda/machine.h"
#include "regard/merge.h"
#include "support/case.h"

namespace regard::test {
namespace {

TEST(GpuRows, MergeIsTheHostsInPlaceToo) {
  Random random(0);
  TestGpu gpu;
  for (const Dims& rows : {Dims{}, Dims{7}, Dims{2, 3, 5}}) {
    for (const Dims& states : {rows, concat(rows, {2})}) {
      const auto part = [&](DType dtype) {
        return std::pair(Tensor(dtype, concat(rows, {40}), [&] { return random.normal(); }),
                         Tensor(DType::float32, states, [&] { return 1 + 3 * random.uniform(); }));
      };
      const DType dtype = random.pick({DType::float32, DType::bfloat16, DType::float16});
      const auto [first, second, empty, expected] =
          std::array{part(dtype), part(dtype), part(dtype), part(dtype)};
      empty.first.assign(Values(element_count(rows) * 40, nan));
      Values nothing(element_count(states), -inf);
      for (std::size_t at = 1; states != rows && at < nothing.size(); at += 2) nothing[at] = 0;
      empty.second.assign(nothing);
      std::vector<ConstView> outputs{first.first, empty.first, second.first};
      std::vector<ConstView> lses{first.second, empty.second, second.second};
      merge(outputs, lses, expected.first, expected.second);
      for (ConstView& view : outputs) view = view.on(0);
      for (ConstView& view : lses) view = view.on(0);
      merge(outputs, lses, on_gpu(second.first), on_gpu(second.second), {.executor = &gpu});
      EXPECT_TRUE(near(second.first.values(), expected.first.values(),
                       dtype == DType::float32 ? 1e-6 : 2e-2));
      EXPECT_TRUE(near(second.second.values(), expected.second.values(), 2e-6));
    }
  }
}

TEST(GpuRows, RopeHasTheHostsBits) {
  Random random(0);
  TestGpu gpu;
  const auto normal = [&] { return random.normal(); };
  for (int round = 0; round < 12; ++round) {
    const DType dtype = random.pick({DType::float32, DType::bfloat16, DType::float16});
    const Tensor x(dtype, {2, 3, 5, 80}, normal);
    const Tensor expected(dtype, x.shape());
    const Tensor cos(random.pick({dtype, DType::float32}), {9, random.pick<int64_t>({8, 40})},
                     normal);
    const Tensor sin(cos.dtype(), cos.shape(), normal);
    const Tensor positions(DType::int32, random.pick({Dims{5}, Dims{2, 3, 1}}),
                           [&] { return static_cast<double>(random.between(0, 8)); });
    RopeOptions options{
        .interleaved = random.chance(0.5), .cos = cos, .sin = sin, .inverse = random.chance(0.5)};
    rope(x, positions, expected, options);
    options.cos = on_gpu(cos);
    options.sin = on_gpu(sin);
    options.executor = &gpu;
    rope(on_gpu(x), on_gpu(positions), on_gpu(x), options);
    EXPECT_TRUE(identical(x.values(), expected.values()));
  }
}

}  // namespace
}  // namespace regard::test
