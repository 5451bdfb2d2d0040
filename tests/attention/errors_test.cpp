#include "support/errors.h"

#include <cmath>

#include "regard/regard.h"
#include "support/case.h"

namespace regard::test {
namespace {

Tensor floats(const Dims& shape) {
  return {DType::float32, shape, 77};
}

class Refusal : public testing::Test {
 protected:
  std::string dense(const AttentionOptions& options = {}) const {
    return refusal([&] { attention(q, k, v, out, options); });
  }

  static std::string packed(const Values& offsets, const AttentionOptions& options = {}) {
    const Tensor x = floats({8, 1, 4});
    const Tensor sound(DType::int32, {3}, {0, 2, 8});
    return refusal([&] {
      attention_varlen(x, x, x, sound, Tensor(DType::int64, {std::ssize(offsets)}, offsets),
                       floats({8, 1, 4}), options);
    });
  }

  void TearDown() override { EXPECT_EQ(out.values(), Values(element_count(out.shape()), 77)); }

  Tensor q = floats({2, 4, 3, 8});
  Tensor k = floats({2, 2, 5, 8});
  Tensor v = floats({2, 2, 5, 6});
  Tensor out = floats({2, 4, 3, 6});
};

TEST_F(Refusal, OfShapesThatDisagree) {
  v = floats({2, 2, 4, 6});
  EXPECT_EQ(dense(), "attention: v has length 4, expected 5 like k");
  v = floats({2, 1, 5, 6});
  EXPECT_EQ(dense(), "attention: v has 1 heads, expected 2 like k");
  k = v = floats({2, 3, 5, 8});
  EXPECT_EQ(dense(), "attention: k has 3 heads, expected a divisor of the 4 heads of q");
  k = floats({2, 2, 5, 7});
  EXPECT_EQ(dense(), "attention: k has head size 7, expected 8 like q");
  k = floats({3, 2, 5, 8});
  EXPECT_EQ(dense(),
            "attention: k has shape (3, 2, 5, 8), expected leading axes that broadcast with (2,)");
  q = floats({8});
  EXPECT_EQ(dense(),
            "attention: q has shape (8,), expected (..., heads, length, head size) or (length, "
            "head size)");
}

TEST_F(Refusal, OfTypes) {
  EXPECT_EQ(dense({.mask = floats({5})}),
            "attention: mask has type float32, expected bool; give an additive mask as bias");
  EXPECT_EQ(dense({.key_lengths = floats({2})}),
            "attention: key_lengths has type float32, expected int32 or int64");
  EXPECT_EQ(dense({.bias = Tensor(DType::boolean, {5})}),
            "attention: bias has type bool, expected float32, bfloat16, float16 or float64");
  v = Tensor(DType::float16, v.shape());
  EXPECT_EQ(dense(), "attention: v has type float16, expected float32 like k");
  k = Tensor(DType::float64, k.shape());
  EXPECT_EQ(dense(), "attention: k has type float64, expected float32 like q, or a 16-bit type");
}

TEST_F(Refusal, OfOutputs) {
  EXPECT_EQ(dense({.lse = floats({2, 4}).view()}),
            "attention: lse has shape (2, 4), expected (2, 4, 3)");
  EXPECT_EQ(dense({.state = floats({2, 4, 3}).view()}),
            "attention: state has shape (2, 4, 3), expected (2, 4, 3, 2)");
  out = floats({1, 4, 3, 6}).expanded({2, 4, 3, 6});
  EXPECT_EQ(dense(),
            "attention: out has strides (0, 18, 6, 1), expected an output with no stride of 0");
  out = Tensor(DType::float16, {2, 4, 3, 6}, 77);
  EXPECT_EQ(dense(), "attention: out has type float16, expected float32");
}

TEST_F(Refusal, OfSizesPastTheLimits) {
  const auto with_keys = [&](const ConstView& keys) {
    return refusal([&] { attention(q, keys, keys, out); });
  };
  const float one = 0;
  EXPECT_EQ(with_keys({&one, {int64_t{1} << 31, 8}, {0, 0}}),
            "attention: the length of k is 2147483648, expected 0 to 2147483647");
  EXPECT_EQ(with_keys({&one, {5, 4097}, {0, 0}}),
            "attention: k has head size 4097, expected 8 like q");
  EXPECT_EQ(with_keys({&one, {5, 0}}), "attention: k has head size 0, expected 8 like q");
  EXPECT_EQ(with_keys({&one, {-5, 8}}),
            "attention: k has shape (-5, 8), expected no negative size");
  EXPECT_EQ(with_keys({&one, {5, 8}, {1}}),
            "attention: k has strides (1,), expected one for each axis of (5, 8)");
  EXPECT_EQ(with_keys({nullptr, DType::float32, {5, 8}}),
            "attention: k has a null pointer, expected memory for shape (5, 8)");
  EXPECT_EQ(refusal([] { Dims({1, 1, 1, 1, 1, 1, 1, 1, 1}); }),
            "Dims: the shape has 9 axes, expected at most 8");
  EXPECT_EQ(refusal([&] { q.transposed(0, 4); }),
            "Dims: axis is 4, expected one of the 4 axes of (2, 4, 3, 8)");
}

TEST_F(Refusal, OfOptions) {
  EXPECT_EQ(dense({.scale = NAN}), "attention: scale is nan, expected a number from -1e38 to 1e38");
  EXPECT_EQ(
      dense({.softcap = 0}),
      "attention: softcap is 0, expected a number from 1e-30 to 1e30; leave it out for no cap");
  EXPECT_EQ(
      dense({.window = {.left = -1}}),
      "attention: the left side of window is -1, expected 0 or more, or none for an open side");
  EXPECT_EQ(dense({.query_offset = int64_t{1} << 31}),
            "attention: query_offset is 2147483648, expected -2147483647 to 2147483647");
  EXPECT_EQ(dense({.key_lengths = Tensor(DType::int32, {2}, {5, 6})}),
            "attention: key_lengths[1] is 6, expected 0 to 5");
  EXPECT_EQ(dense({.key_lengths = Tensor(DType::int32, {2, 1})}),
            "attention: key_lengths has shape (2, 1), expected (2,), the axes before the heads");
  EXPECT_EQ(dense({.mask = Tensor(DType::boolean, {2, 3, 5})}),
            "attention: mask has shape (2, 3, 5), expected one that broadcasts to (..., H, Lq, Lk) "
            "= (2, 4, 3, 5)");
  EXPECT_EQ(dense({.sinks = floats({2})}),
            "attention: sinks has shape (2,), expected one that broadcasts to (..., H) = (2, 4)");
}

TEST_F(Refusal, OfDropoutAndAdditiveWeights) {
  EXPECT_EQ(dense({.dropout = 1.5, .seed = 0}), "attention: dropout is 1.5, expected 0 to 1");
  EXPECT_EQ(dense({.dropout = 0.5}),
            "attention: seed is missing, expected one because dropout is 0.5");
  EXPECT_EQ(refusal([&] { additive_attention(q, k, v, floats({7}), out); }),
            "additive_attention: w has shape (7,), expected (8,) or one such row for each head");
  EXPECT_EQ(refusal([&] { additive_attention(q, k, v, floats({8}), out, {.scale = 1}); }),
            "additive_attention: scale is 1, expected none: scale w instead");
}

TEST_F(Refusal, OfKeyLengthsThatLeavePositionsAmbiguous) {
  const Tensor lengths(DType::int32, {2}, {4, 5});
  const Tensor slopes = floats({4});
  for (const AttentionOptions& options : {AttentionOptions{.causal = true, .key_lengths = lengths},
                                          {.window = {.right = 1}, .key_lengths = lengths},
                                          {.key_lengths = lengths, .alibi_slopes = slopes}}) {
    EXPECT_NE(dense(options).find("give query_offset = key_lengths - 3 if"), std::string::npos);
  }
}

TEST_F(Refusal, OfOffsets) {
  EXPECT_EQ(packed({0, 2, 8}), "no error");
  EXPECT_EQ(packed({1, 2, 8}), "attention_varlen: k_offsets[0] is 1, expected 0");
  EXPECT_EQ(packed({0, 5, 4}),
            "attention_varlen: k_offsets[2] is 4, expected 5 (the offset before it) to 8 (the "
            "number of tokens)");
  EXPECT_EQ(packed({0, 9, 9}),
            "attention_varlen: k_offsets[1] is 9, expected 0 (the offset before it) to 8 (the "
            "number of tokens)");
  EXPECT_EQ(packed({0, 8}), "attention_varlen: k_offsets has shape (2,), expected (3,)");
  EXPECT_EQ(packed({0, 2, 8}, {.bias = floats({1})}),
            "attention_varlen: bias was given, expected none for a packed or paged batch");
}

TEST_F(Refusal, OfPartsToMerge) {
  const Tensor lse = floats({2, 4, 3});
  const auto merged = [&](const std::vector<ConstView>& outputs,
                          const std::vector<ConstView>& lses) {
    return refusal([&] { merge(outputs, lses, out, lse); });
  };
  EXPECT_EQ(merged({}, {}), "merge: outputs has 0 parts, expected at least 1");
  EXPECT_EQ(merged({out, out}, {lse}), "merge: lses has 1 parts, expected 2 like outputs");
  EXPECT_EQ(merged({out, q}, {lse, lse}),
            "merge: outputs[1] has shape (2, 4, 3, 8), expected (2, 4, 3, 6)");
  EXPECT_EQ(merged({out}, {floats({2, 3, 4})}),
            "merge: lses[0] has shape (2, 3, 4), expected (2, 4, 3) for log-sum-exps or (2, 4, 3, "
            "2) for states");
}

}  // namespace
}  // namespace regard::test
