#include "regard/backward.h"

#include <cmath>
#include <iostream>
#include <limits>

#include "base/elements.h"
#include "support/bound.h"
#include "support/errors.h"
#include "support/targets.h"

namespace regard::test {
namespace {

Case with_ones(Case call) {
  const Sizes n = call.sizes();
  call.d_out = Tensor(call.q.dtype(), {n.batch, n.heads, n.query_len, n.value_dim}, 1);
  return call;
}

void fill(const Tensor& tensor, double value) {
  tensor.assign(Values(element_count(tensor.shape()), value));
}

ON_EVERY_TARGET(Backward);

TEST_P(Backward, RandomOptionsMatchTheReference) {
  for (int seed = 0; seed < cases(200); ++seed) {
    Random random(seed);
    std::vector calls{random_training_case(random, light_effort() ? 140 : 260)};
    std::vector results{calls[0].run(nullptr, &random)};
    if (matches_reference(calls, results)) continue;
    // A gradient of few numbers is too small a sample: the plain formula may be exact by chance.
    while (calls.size() < 8 && calls[0].q.dtype() == DType::float32) {
      calls.push_back(Case(calls[0]));
      calls.back().add_normal_gradients(random);
      results.push_back(calls.back().run());
    }
    EXPECT_TRUE(matches_reference(calls, results)) << ", seed " << seed;
  }
}

TEST_P(Backward, ABiasThatIsTheSameForAllKeysHasNoGradient) {
  for (const DType dtype : floating_types) {
    Random random(5);
    Case call = normal_inputs(random, {.heads = 16, .query_len = 10, .key_len = 150}, dtype);
    call.add_normal_gradients(random);
    call.d_lse.reset();
    call.bias = Tensor(dtype, {1, 1}, 0.5);
    EXPECT_TRUE(identical(call.run().d_bias, Values{0}));
    call.bias = Tensor(dtype, {16, 1, 1}, 0.5);
    call.sinks = Tensor(DType::float32, {16}, 4);
    EXPECT_TRUE(matches_reference(call, call.run()));
  }
}

TEST_P(Backward, SeveralBlocksAddToOneHead) {
  for (const DType dtype : floating_types) {
    Random random(1);
    const int64_t length = 9 * kernels().strip_rows + 1;
    Case call = normal_inputs(random,
                              {.heads = 4,
                               .kv_heads = 2,
                               .query_len = length,
                               .key_len = 70,
                               .head_dim = 4,
                               .value_dim = 3},
                              dtype);
    call.add_normal_gradients(random);
    EXPECT_TRUE(matches_reference(call, call.run()));
    call.query_offset = Tensor(DType::int32, {}, -100);
    call.window = {.left = 9, .right = 0};
    call.bias = Tensor(DType::float32, {70}, [&] { return random.normal(); });
    EXPECT_TRUE(matches_reference(call, call.run()));
  }
}

TEST_P(Backward, LargeHeads) {
  for (const DType dtype : floating_types) {
    Random random(2);
    Case call = normal_inputs(
        random, {.query_len = light() ? 3 : 50, .key_len = 9, .head_dim = 4096, .value_dim = 257},
        dtype);
    call.add_normal_gradients(random);
    EXPECT_TRUE(matches_reference(call, call.run()));
  }
}

TEST_P(Backward, EachGradientCanBeAskedForAlone) {
  Random random(3);
  Case call = normal_inputs(random, {.heads = 8, .query_len = 140, .key_len = 20}, DType::bfloat16);
  call.add_normal_gradients(random);
  const Result all = call.run();
  const Tensor out(call.q.dtype(), call.q.shape());
  const Tensor state(DType::float32, {1, 8, 140, 2});
  attention(call.q, call.k, call.v, out, {.state = state.view()});
  for (const auto& [which, input, expected] : {std::tuple{&Gradients::q, call.q, all.d_q},
                                               {&Gradients::k, call.k, all.d_k},
                                               {&Gradients::v, call.v, all.d_v}}) {
    const Tensor gradient(input.dtype(), input.shape(), 77);
    Gradients gradients;
    gradients.*which = gradient.view();
    attention_backward(call.q, call.k, call.v,
                       {.out = out, .state = state, .d_out = call.d_out.value()}, gradients);
    EXPECT_TRUE(identical(gradient.values(), expected));
  }
}

ON_EVERY_KERNEL(BackwardEdgeCase);

TEST_P(BackwardEdgeCase, ARowWithNoVisibleKeyHasNoGradient) {
  Random random(4);
  Case call = with_ones(normal_inputs(random, {.query_len = 4, .key_len = 4}));
  call.causal = true;
  call.window = {.left = 1, .right = 0};
  call.mask = Tensor(DType::boolean, {4}, {1, 1, 0, 0});
  const Result clean = call.run();
  EXPECT_TRUE(matches_reference(call, clean));
  EXPECT_TRUE(identical(Values(clean.d_q.begin() + 24, clean.d_q.end()), Values(8, 0)));
  fill(call.q.narrowed(2, 3, 1), nan);
  fill(call.d_out->narrowed(2, 3, 1), nan);
  EXPECT_TRUE(same_bits(call.run(), clean));
}

TEST_P(BackwardEdgeCase, KeysHiddenFromEveryQueryChangeNoBit) {
  for (int seed = 0; seed < cases(100); ++seed) {
    Random random(seed);
    Case call = random_training_case(random, 140);
    const int64_t key_len = call.sizes().key_len;
    const int64_t key = random.between(0, key_len - 1);
    if (random.chance(0.5)) {
      call.mask = Tensor(DType::boolean, {key_len}, 1);
      call.mask->set({key}, 0);
    } else {
      call.bias = Tensor(DType::float32, {key_len}, 0.5);
      call.bias->set({key}, -infinity<double>);
    }
    const Result clean = call.run();
    fill(call.k.narrowed(2, key, 1), random.pick({nan, infinity<double>}));
    fill(call.v.narrowed(2, key, 1), random.pick({nan, infinity<double>}));
    EXPECT_TRUE(same_bits(call.run(), clean)) << call << ", seed " << seed;
  }
}

TEST_P(BackwardEdgeCase, NanInAnyInputReachesTheGradients) {
  for (int input = 0; input < 4; ++input) {
    Random random(5);
    const Case call = with_ones(normal_inputs(random, {.query_len = 5, .key_len = 5}));
    std::array{call.q, call.k, call.v, call.d_out.value()}[input].set({2, 0}, nan);
    EXPECT_TRUE(matches_reference(call, call.run())) << input;
  }
}

TEST_P(BackwardEdgeCase, AHugeFiniteBiasKeepsItsSum) {
  Case call = with_ones(uniform_inputs({.query_len = 3, .key_len = 3}));
  call.bias = Tensor(DType::float32, {3, 1}, {std::numeric_limits<float>::lowest(), 0, 0});
  EXPECT_TRUE(near(call.run().d_v, Values(24, 1)));
}

TEST_P(BackwardEdgeCase, ASingleKeyGivesQueriesAndKeysNoGradient) {
  Random random(6);
  Case call = normal_inputs(random, {.query_len = 3, .key_len = 1, .head_dim = 200});
  call.add_normal_gradients(random);
  call.causal = true;
  const Result result = call.run();
  EXPECT_TRUE(identical(result.d_q, Values(600, 0)));
  EXPECT_TRUE(identical(result.d_k, Values(200, 0)));
}

TEST_P(BackwardEdgeCase, ThroughTheSoftcap) {
  Case call = with_ones(uniform_inputs({.key_len = 2, .head_dim = 1}));
  call.q.assign({1});
  call.k.assign({2, 0});
  call.v.assign({1, 0});
  call.softcap = 1;
  const Result result = call.run();
  EXPECT_TRUE(near(result.out, {0.72393}, 1e-5));
  EXPECT_TRUE(near(result.d_q, {0.0282}, 1e-4));
  EXPECT_TRUE(near(result.d_k, {0.0141, -0.1999}, 1e-4));
}

TEST_P(BackwardEdgeCase, GroupedHeadsShareTheirValues) {
  Case call = uniform_inputs({.heads = 6, .kv_heads = 2, .value_dim = 1});
  call.d_out = Tensor(DType::float32, {1, 6, 1, 1}, {1, 2, 3, 4, 5, 6});
  EXPECT_TRUE(near(call.run().d_v, {6, 15}));
}

TEST_P(BackwardEdgeCase, EmptyInputsGiveZeros) {
  for (const Sizes& sizes :
       {Sizes{.query_len = 0}, Sizes{.key_len = 0}, Sizes{.heads = 0}, Sizes{.batch = 0}}) {
    Case call = with_ones(uniform_inputs(sizes));
    call.bias = Tensor(DType::float32, {sizes.query_len, sizes.key_len});
    call.sinks = Tensor(DType::float32, {1});
    const Result result = call.run();
    for (const Values& gradient :
         {result.d_q, result.d_k, result.d_v, result.d_bias, result.d_sinks}) {
      EXPECT_EQ(gradient, Values(gradient.size(), 0));
    }
  }
}

TEST(BackwardRefusal, NamesTheArgument) {
  const Tensor x(DType::float32, {2, 3, 4});
  const Tensor state(DType::float32, {2, 3, 2});
  const Tensor wrong(DType::float32, {2, 3});
  const auto refused = [&](const BackwardInputs& inputs, const Gradients& gradients) {
    return refusal([&] { attention_backward(x, x, x, inputs, gradients); });
  };
  EXPECT_EQ(refused({x, wrong, x}, {}),
            "attention_backward: state has shape (2, 3), expected (2, 3, 2)");
  EXPECT_EQ(refused({x, state, wrong}, {}),
            "attention_backward: d_out has shape (2, 3), expected (2, 3, 4)");
  EXPECT_EQ(refused({x, state, x}, {.k = wrong.view()}),
            "attention_backward: the gradient of k has shape (2, 3), expected (2, 3, 4)");
  EXPECT_EQ(refused({x, state, x}, {.bias = wrong.view()}),
            "attention_backward: the gradient of bias was asked for, expected that input to be "
            "given too");
}

}  // namespace
}  // namespace regard::test
