#include "regard/delta_rule.h"

#include <cmath>
#include <numeric>

#include "support/case.h"
#include "support/errors.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(DeltaRule);

struct DeltaSizes {
  int64_t batch = 1, length = 70, key_heads = 1, heads = 2, head_dim = 8, value_dim = 16;
};

/// Inputs, results and gradients are listed as q, k, v, g, beta and the state.
struct DeltaCase {
  DeltaCase(Random& random, const DeltaSizes& sizes, DType dtype = DType::float32,
            double decay = 0.1, const Values& cuts = {})
      : sizes(sizes) {
    const auto [batch, length, key_heads, heads, head_dim, value_dim] = sizes;
    const DType sums = dtype == DType::float64 ? dtype : DType::float32;
    const auto normal = [&] { return random.normal(); };
    const auto short_key = [&] { return random.normal() / std::sqrt(2 * sizes.head_dim); };
    const Dims keys{batch, length, key_heads, head_dim};
    const Dims state{cuts.empty() ? batch : std::ssize(cuts) - 1, heads, head_dim, value_dim};
    inputs = {Tensor(dtype, keys, normal),
              Tensor(dtype, keys, short_key),
              Tensor(dtype, {batch, length, heads, value_dim}, normal),
              Tensor(sums, {batch, length, heads}, [&] { return -decay * random.uniform(); }),
              Tensor(dtype, {batch, length, heads}, [&] { return random.uniform(); }),
              Tensor(sums, state, normal)};
    upstream = {Tensor(dtype, inputs[2].shape(), normal), Tensor(sums, state, normal)};
    if (!cuts.empty()) offsets = Tensor(DType::int32, {std::ssize(cuts)}, cuts);
  }

  DeltaRuleOptions options(Executor* executor) const {
    DeltaRuleOptions given{
        .initial_state = inputs[5], .normalize = normalize, .executor = executor};
    if (offsets) given.offsets = *offsets;
    return given;
  }

  static std::vector<Tensor> blank(const std::vector<Tensor>& like) {
    std::vector<Tensor> tensors;
    tensors.reserve(like.size());
    for (const Tensor& each : like) tensors.emplace_back(each.dtype(), each.shape(), nan);
    return tensors;
  }

  std::vector<Tensor> forward(Executor* executor = nullptr) const {
    std::vector<Tensor> results = blank(upstream);
    DeltaRuleOptions given = options(executor);
    given.final_state = results[1];
    gated_delta_rule(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], results[0], given);
    return results;
  }

  std::vector<Tensor> backward(Executor* executor = nullptr) const {
    std::vector<Tensor> d = blank(inputs);
    gated_delta_rule_backward(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4],
                              {upstream[0], upstream[1]}, {d[0], d[1], d[2], d[3], d[4], d[5]},
                              options(executor));
    return d;
  }

  std::vector<Values> values() const {
    std::vector<Values> all;
    all.reserve(inputs.size());
    for (const Tensor& each : inputs) all.push_back(each.values());
    return all;
  }

  /// The definition: one token of one head.
  void step(const std::vector<Values>& x, int64_t token, int64_t head, double* state,
            double* out) const {
    const int64_t width = sizes.head_dim;
    const int64_t row = token * sizes.heads + head;
    const int64_t key_row = token * sizes.key_heads + head / (sizes.heads / sizes.key_heads);
    const double* q = &x[0][key_row * width];
    const double* k = &x[1][key_row * width];
    const auto factor = [&](const double* y) {
      return normalize ? 1 / std::sqrt(std::inner_product(y, y + width, y, 1e-6)) : 1;
    };
    const double q_factor = factor(q) / std::sqrt(width);
    const double k_factor = factor(k);
    const double decay = std::exp(x[3][row]);
    for (int64_t column = 0; column < sizes.value_dim; ++column) {
      double error = x[2][row * sizes.value_dim + column];
      for (int64_t d = 0; d < width; ++d) {
        error -= k_factor * k[d] * (state[d * sizes.value_dim + column] *= decay);
      }
      for (int64_t d = 0; d < width; ++d) {
        out[column] += q_factor * q[d] *
                       (state[d * sizes.value_dim + column] += k_factor * k[d] * x[4][row] * error);
      }
    }
  }

  std::vector<Values> recurrence(const std::vector<Values>& x) const {
    std::vector<Values> results{Values(x[2].size()), x[5]};
    const auto start = [&](int64_t sequence) {
      return offsets ? static_cast<int64_t>(offsets->at({sequence})) : sequence * sizes.length;
    };
    for (int64_t index = 0; index < inputs[5].shape()[0] * sizes.heads; ++index) {
      const int64_t head = index % sizes.heads;
      for (int64_t token = start(index / sizes.heads); token < start(index / sizes.heads + 1);
           ++token) {
        step(x, token, head, &results[1][index * sizes.head_dim * sizes.value_dim],
             &results[0][(token * sizes.heads + head) * sizes.value_dim]);
      }
    }
    return results;
  }

  /// How fast the recurrence's product with `upstream` changes as one input moves along
  /// `direction`.
  double slope(int input, const Values& direction) const {
    constexpr double small = 1e-6;
    double change = 0;
    for (const double sign : {1, -1}) {
      std::vector<Values> x = values();
      for (std::size_t at = 0; at < direction.size(); ++at)
        x[input][at] += sign * small * direction[at];
      const std::vector<Values> results = recurrence(x);
      for (const int part : {0, 1}) {
        change += sign * std::inner_product(results[part].begin(), results[part].end(),
                                            upstream[part].values().begin(), 0.0);
      }
    }
    return change / (2 * small);
  }

  void expect_the_definition(Random& random) const {
    const DType dtype = inputs[0].dtype();
    const double tolerance = dtype == DType::float64   ? 1e-12
                             : dtype == DType::float32 ? 1e-5
                                                       : 1e-2;
    const std::vector<Tensor> results = forward();
    const std::vector<Values> expected = recurrence(values());
    for (const int part : {0, 1}) {
      const Values actual = results[part].values();
      for (std::size_t at = 0; at < actual.size(); ++at) {
        ASSERT_NEAR(actual[at], expected[part][at], tolerance * (1 + std::abs(expected[part][at])));
      }
    }
    const std::vector<Tensor> gradients = backward();
    for (int input = 0; input < 6; ++input) {
      const Values gradient = gradients[input].values();
      const Values direction =
          Tensor(DType::float64, inputs[input].shape(), [&] { return random.normal(); }).values();
      const double length =
          std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 1.0));
      EXPECT_NEAR(std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0),
                  slope(input, direction), std::max(2 * tolerance, 1e-6) * length)
          << "input " << input;
    }
  }

  DeltaSizes sizes;
  std::vector<Tensor> inputs;
  std::vector<Tensor> upstream;
  std::optional<Tensor> offsets;
  bool normalize = false;
};

TEST_P(DeltaRule, RandomCasesFollowTheRecurrenceWithTheirGradients) {
  for (int seed = 0; seed < cases(30); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const bool packed = random.chance(0.3);
    const int64_t key_heads = random.between(1, 2);
    const DeltaSizes sizes{.batch = packed ? 1 : random.between(1, 2),
                           .length = random.pick({0, 1, 2, 32, 33, 75}),
                           .key_heads = key_heads,
                           .heads = key_heads * random.between(1, 3),
                           .head_dim = random.pick({1, 8, 21}),
                           .value_dim = random.pick({1, 5, 16, light() ? 20 : 70})};
    const auto cut = static_cast<double>(random.between(0, sizes.length));
    DeltaCase call(random, sizes,
                   random.pick({DType::float32, DType::float32, DType::float64, DType::bfloat16,
                                DType::float16}),
                   random.pick({0.0, 0.1, 3.0}),
                   packed ? Values{0, std::floor(cut / 4), std::floor(cut / 4), cut} : Values{});
    call.normalize = sizes.head_dim > 1 && random.chance(0.5);
    for (Tensor& input : call.inputs) {
      if (random.chance(0.5)) input = input.scrambled(random);
    }
    call.expect_the_definition(random);
  }
}

TEST_P(DeltaRule, StrongDecayNeitherOverflowsNorSpoilsTheTokensAfterIt) {
  Random random(1);
  const DeltaCase call(random, {});
  for (const auto& [token, g] : {std::pair{3, -200.0}, {4, -1e30}, {40, -inf}, {41, -inf}}) {
    call.inputs[3].set({0, token, 0}, g);
  }
  call.expect_the_definition(random);
  EXPECT_EQ(call.backward()[3].at({0, 4, 0}), 0);
}

TEST_P(DeltaRule, NanInATokenChangesNoEarlierOutput) {
  Random random(2);
  const DeltaCase call(random, {});
  const Tensor clean = call.forward()[0];
  for (int input = 0; input < 5; ++input) {
    const Tensor later = call.inputs[input].narrowed(1, 45, 1);
    later.assign(Values(later.values().size(), nan));
  }
  const Tensor out = call.forward()[0];
  EXPECT_TRUE(identical(out.narrowed(1, 0, 45).values(), clean.narrowed(1, 0, 45).values()));
  EXPECT_TRUE(std::isnan(out.at({0, 69, 0, 0})));
}

TEST_P(DeltaRule, TheStateCanBeUpdatedInPlace) {
  for (const int64_t length : {0, 1, 70}) {
    Random random(3);
    const DeltaCase call(random, {.length = length});
    const std::vector<Tensor> expected = call.forward();
    const std::vector<Tensor>& x = call.inputs;
    gated_delta_rule(x[0], x[1], x[2], x[3], x[4], expected[0],
                     {.initial_state = x[5], .final_state = x[5]});
    EXPECT_TRUE(identical(x[5].values(), expected[1].values()));
  }
}

TEST_P(DeltaRule, HasTheSameBitsOnOneTwoAndSevenThreads) {
  Random random(4);
  const DeltaCase call(random,
                       {.batch = 2, .length = 100, .key_heads = 2, .heads = 4, .head_dim = 32});
  const auto results = [&](Executor* executor) {
    Values all = call.forward(executor)[0].values();
    for (const Tensor& gradient : call.backward(executor))
      std::ranges::copy(gradient.values(), std::back_inserter(all));
    return all;
  };
  for (const int count : {2, 7}) {
    Threads threads(count);
    EXPECT_TRUE(identical(results(&threads), results(&serial_executor())));
    EXPECT_GT(threads.most_used(), 1);
  }
}

TEST(DeltaRuleErrors, NameTheArgument) {
  Random random(5);
  const auto error = [&](const DeltaSizes& sizes, const Values& cuts = {}) {
    return refusal([&] { DeltaCase(random, sizes, DType::float32, 0, cuts).forward(); });
  };
  EXPECT_EQ(error({.key_heads = 2, .heads = 3}),
            "gated_delta_rule: q has 2 heads, expected a divisor of the 3 heads of v");
  EXPECT_EQ(error({.batch = 2}, {0, 1}),
            "gated_delta_rule: q has a batch of 2, expected 1 with offsets");
  EXPECT_EQ(error({}, {0, 71}),
            "gated_delta_rule: offsets[1] is 71, expected 0 (the offset before it) to 70 (the "
            "number of tokens)");
}

}  // namespace
}  // namespace regard::test
