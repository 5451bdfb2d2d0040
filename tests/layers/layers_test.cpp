// The public layers on every target. test_layers.py compares them with PyTorch's.
#include <numeric>

#include "regard/regard.h"
#include "support/errors.h"
#include "support/targets.h"
#include "support/tensor.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Layers);

Tensor normal_rows(const Dims& shape, std::uint64_t seed, DType dtype = DType::float32) {
  Random random(seed);
  return {dtype, shape, [&] { return random.normal(); }};
}

Values values_of(const Parameter& parameter, bool gradient = false) {
  const Tensor values(DType::float32, parameter.shape());
  gradient ? parameter.read_gradient(values) : parameter.read(values);
  return values.values();
}

double dot_of(const Values& first, const Values& second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
}

ResidualBlock small_block(bool pre_norm, Activation activation) {
  std::mt19937_64 random(1);
  return ResidualBlock(
      {.attention = {.width = 24, .heads = 4, .kv_heads = 2, .causal = true, .rotary = Rotary{}},
       .feed_forward = {.hidden = 35, .activation = activation, .gated = pre_norm},
       .norm = {.kind = pre_norm ? NormKind::rms : NormKind::layer},
       .pre_norm = pre_norm},
      random);
}

TEST_P(Layers, LinearIsAProductForAnyShapeTypeAndStrides) {
  for (int seed = 0; seed < cases(40); ++seed) {
    Random random(seed);
    std::mt19937_64 engine(seed);
    const int64_t rows = random.between(0, 20);
    const int64_t inputs = random.between(1, seed % 4 == 0 ? 500 : 40);
    const int64_t outputs = random.between(1, seed % 4 == 1 ? 150 : 20);
    const Linear layer({.inputs = inputs, .outputs = outputs}, engine,
                       random.pick({DType::float32, DType::bfloat16, DType::float16}));
    layer.parameter("bias").assign(normal_rows({outputs}, seed));
    const Tensor x =
        normal_rows({rows, inputs}, seed, random.pick({DType::float32, DType::float16}));
    const Tensor y = Tensor(DType::float32, {rows, outputs}, nan).scrambled(random);
    layer.forward(x.scrambled(random), y);

    const Values weight = values_of(layer.parameter("weight"));
    const Values bias = values_of(layer.parameter("bias"));
    const Values given = x.values();
    const Values found = y.values();
    for (int64_t at = 0; at < rows * outputs; ++at) {
      const auto row = given.begin() + at / outputs * inputs;
      const double exact = std::inner_product(
          row, row + inputs, weight.begin() + at % outputs * inputs, bias[at % outputs]);
      ASSERT_NEAR(found[at], exact, 1e-5) << "seed " << seed;
    }
  }
}

TEST_P(Layers, GradientsAreTheSlopeOfTheOutput) {
  for (const Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
    const ResidualBlock block = small_block(activation != Activation::gelu, activation);
    const Dims shape{1, 9, 24};
    const Tensor x = normal_rows(shape, 1);
    const Tensor d_y = normal_rows(shape, 2);
    const Tensor y(DType::float32, shape);
    const Tensor d_x(DType::float32, shape);
    Tape tape;
    block.forward(x, y, {.tape = &tape});
    block.backward(tape, d_y, {.d_x = d_x});

    // Along the gradient, the slope is its squared length.
    const auto expect_slope = [&](const Tensor& point, const Values& gradient, const auto& assign) {
      const Values start = point.values();
      const double length = std::sqrt(dot_of(gradient, gradient));
      const auto loss_at = [&](double step) {
        Values moved = start;
        for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += step * gradient[i] / length;
        point.assign(moved);
        assign();
        block.forward(x, y);
        return dot_of(y.values(), d_y.values());
      };
      EXPECT_NEAR((loss_at(0.01) - loss_at(-0.01)) / 0.02, length, 0.01 * length);
      loss_at(0);
    };
    expect_slope(x, d_x.values(), [] {});
    for (const char* name :
         {"attention.key.weight", "attention_norm.weight", "feed_forward.up.bias"}) {
      const Parameter& parameter = block.parameter(name);
      const Tensor point(DType::float32, parameter.shape(), values_of(parameter));
      expect_slope(point, values_of(parameter, true), [&] { parameter.assign(point); });
    }
  }
}

TEST_P(Layers, PackedAndCachedSequencesGiveWhatEachGivesAlone) {
  const ResidualBlock block = small_block(true, Activation::silu);
  const Tensor x = normal_rows({12, 24}, 3);
  const Tensor packed(DType::float32, {12, 24});
  const int64_t offsets[] = {0, 4, 4, 12};
  block.forward(x, packed, {.offsets = offsets});
  const Values second = packed.narrowed(0, 4, 8).values();

  const Tensor alone(DType::float32, {8, 24}, x.narrowed(0, 4, 8).values());
  block.forward(alone, alone);
  EXPECT_TRUE(identical(alone.values(), second));

  KVCache cache({.layers = 1, .kv_heads = 2, .head_dim = 6});
  const int64_t sequence[] = {cache.new_sequence()};
  for (const auto& [first, count] : {std::pair(0, 6), {6, 1}, {7, 1}}) {
    block.forward(x.narrowed(0, 4 + first, count), alone.narrowed(0, first, count),
                  {.cache = &cache, .sequences = sequence});
  }
  const Values stepped = alone.values();
  for (std::size_t at = 0; at < second.size(); ++at) ASSERT_NEAR(stepped[at], second[at], 1e-5);
}

TEST_P(Layers, AdamWFollowsItsFormula) {
  std::mt19937_64 engine(2);
  const Linear layer({.inputs = 5, .outputs = 3}, engine);
  const Parameter& weight = layer.parameter("weight");
  AdamW optimiser({.weight_decay = 0.1, .max_norm = 0.5});
  optimiser.add(layer.parameters());
  optimiser.add(Linear(weight).parameters());
  Values expected = values_of(weight);
  Values mean(15);
  Values square(15);
  for (int step = 1; step <= 3; ++step) {
    const Tensor y(DType::float32, {4, 3});
    Tape tape;
    layer.forward(normal_rows({4, 5}, step), y, {.tape = &tape});
    cross_entropy(y, Tensor(DType::int64, {4}, Values{0, 2, -1, 1}), {.d_logits = y});
    layer.backward(tape, y);
    const Values gradient = values_of(weight, true);
    const Values of_bias = values_of(layer.parameter("bias"), true);
    const double norm = std::sqrt(dot_of(gradient, gradient) + dot_of(of_bias, of_bias));
    EXPECT_NEAR(optimiser.step(0.01), norm, 1e-6);
    const Values found = values_of(weight);
    for (std::size_t i = 0; i < 15; ++i) {
      const double clipped = gradient[i] * std::min(0.5 / norm, 1.0);
      mean[i] = 0.9 * mean[i] + 0.1 * clipped;
      square[i] = 0.999 * square[i] + 0.001 * clipped * clipped;
      expected[i] = expected[i] * (1 - 0.01 * 0.1) -
                    0.01 * mean[i] / (1 - std::pow(0.9, step)) /
                        (std::sqrt(square[i] / (1 - std::pow(0.999, step))) + 1e-8);
      ASSERT_NEAR(found[i], expected[i], 1e-6);
    }
    EXPECT_EQ(values_of(weight, true), Values(15));
  }
}

TEST(LayerErrors, NameTheirCauseAndChangeNothing) {
  std::mt19937_64 engine(3);
  const auto has = [](const std::string& message, const char* part) {
    EXPECT_NE(message.find(part), std::string::npos) << message;
  };
  has(refusal([&] { MultiHeadAttention({.width = 10, .heads = 3}, engine); }), "heads is 3");
  const MultiHeadAttention layer({.width = 8, .heads = 2, .causal = true}, engine);
  const Tensor x = normal_rows({20, 8}, 1);
  const Tensor y(DType::float32, {20, 8});
  has(refusal([&] { layer.forward(x.narrowed(1, 0, 7), y); }), "(20, 7)");
  has(refusal([&] { layer.parameter("quary.weight"); }), "query.weight");

  Tape tape;
  has(refusal([&] { layer.backward(tape, y); }), "last forward call is none");
  const Linear narrow({.inputs = 8, .outputs = 8}, engine, DType::bfloat16);
  has(refusal([&] { narrow.forward(x, y, {.tape = &tape}); }), "bfloat16");
  const Embedding table({.vocabulary = 5, .width = 8}, engine);
  has(refusal([&] { table.forward(Tensor(DType::int32, {20}, 5), y); }), "is 5");

  KVCache cache({.layers = 1, .kv_heads = 2, .head_dim = 4});
  const int64_t sequence[] = {cache.new_sequence()};
  has(refusal([&] { layer.forward(x, y, {.source = x, .cache = &cache, .sequences = sequence}); }),
      "a cache and a source");
  has(refusal([&] { Embedding({.vocabulary = 5, .width = 8, .max_length = 4}, engine); }),
      "max_length is 4");
}

TEST(LayerCache, AFailedCallTakesBackJustWhatItAdded) {
  std::mt19937_64 engine(1);
  const MultiHeadAttention layer({.width = 8, .heads = 2}, engine);
  const Tensor x = normal_rows({20, 8}, 1);
  const Tensor y(DType::float32, {20, 8});
  // Three pages fit. The other layer stays empty, as it is in the middle of a step.
  KVCache cache({.layers = 2, .kv_heads = 2, .head_dim = 4, .page_size = 16, .max_bytes = 6200});
  const int64_t sequences[] = {cache.new_sequence(), cache.new_sequence()};
  const int64_t offsets[] = {0, 10, 20};
  const ForwardOptions options{.offsets = offsets, .cache = &cache, .sequences = sequences};
  layer.forward(x, y, options);
  const int64_t bytes = cache.bytes_used();
  EXPECT_THROW(layer.forward(x, y, options), CacheFull);
  EXPECT_EQ(cache.length(sequences[0]), 10);
  EXPECT_EQ(cache.bytes_used(), bytes);
}

}  // namespace
}  // namespace regard::test
