// The manual's C++ examples, each with the names that it takes for granted.
#include <gtest/gtest.h>

#include <cmath>

#include "regard/regard.h"
#include "support/tensor.h"

namespace regard::test {
namespace {

Tensor filled(const Dims& shape, double value = 0) {
  return {DType::float32, shape, value};
}

TEST(Manual, ViewsAndOptions) {
  constexpr int64_t batch = 1;
  constexpr int64_t heads = 2;
  constexpr int64_t kv_heads = 1;
  constexpr int64_t length = 3;
  const float floats[heads * length * 64]{};
  const std::uint16_t halves[length * 64]{};
  const Tensor v(DType::bfloat16, {batch, kv_heads, length, 1}, 2);
  const Tensor out = filled({batch, heads, length, 1});
#include "cpp-0.inc"
  EXPECT_EQ(out.values(), Values(heads * length, 2));
}

TEST(Manual, Gradients) {
  const Dims shape{40, 2};
  const std::uint64_t step = 1;
  const Tensor q = filled(shape, 1);
  const Tensor& k = q;
  const Tensor& v = q;
  const Tensor& d_out = q;
  const Tensor out = filled(shape);
  const Tensor state = filled(shape);
  const Tensor d_q = filled(shape);
  const Tensor d_k = filled(shape);
  const Tensor d_v = filled(shape);
#include "cpp-1.inc"
  EXPECT_GT(d_v.values()[0], 1);
}

TEST(Manual, PagesOfYourOwn) {
  const Tensor q = filled({1, 1, 1, 2});
  const Tensor k = filled({1, 1, 4, 2});
  const Tensor v = filled({1, 1, 4, 2}, 3);
  const Tensor table(DType::int32, {1, 1}, 0);
  const Tensor lengths(DType::int32, {1}, 4);
  const Tensor out = filled({1, 1, 1, 2});
#include "cache-0.inc"
  EXPECT_EQ(out.values(), Values(2, 3));
}

TEST(Manual, TrainingLayers) {
  const Tensor ids(DType::int32, {5}, 7);
  const Tensor targets(DType::int32, {5}, 9);
  const Tensor x = filled({5, 64});
  const Tensor logits = filled({5, 256});
#include "layers-0.inc"
  EXPECT_NEAR(loss, std::log(256), 1);
}

}  // namespace
}  // namespace regard::test
