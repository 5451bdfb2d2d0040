#include <numeric>

#include "regard/inspection.h"
#include "support/errors.h"
#include "support/reference.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Inspection);

/// A call, and its weights by the reference: the output when the values are the identity.
struct Weighed {
  explicit Weighed(Case given) : call(std::move(given)), n(call.sizes()) {
    int64_t flat = 0;
    call.v = Tensor(call.k.dtype(), {1, n.kv_heads, n.key_len, n.key_len}, [&] {
      const int64_t at = flat++;
      return at / n.key_len % n.key_len == at % n.key_len ? 1 : 0;
    });
    exact = reference(call).out;
  }

  DType dtype() const { return sum_type(call.q.dtype()); }
  double tolerance() const { return dtype() == DType::float64 ? 1e-12 : 1e-5; }
  Tensor result(const Dims& inner, Random& random) const {
    return Tensor(dtype(), concat({n.batch, n.heads}, inner), 77).scrambled(random);
  }

  Case call;
  Sizes n;
  Values exact;
};

TEST_P(Inspection, WeightsMatchTheReferenceWholePooledOrByRows) {
  for (int seed = 0; seed < cases(60); ++seed) {
    Random random(seed);
    const Weighed weighed(random_case(random, light() ? 80 : 150));
    const auto& [call, n, exact] = weighed;
    SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << call);
    const Tensor whole = weighed.result({n.query_len, n.key_len}, random);
    attention_weights(call.q, call.k, whole, call.options());
    ASSERT_TRUE(near(whole.values(), exact, weighed.tolerance()));

    const int64_t rows = random.between(1, n.query_len);
    const int64_t columns = random.chance(0.3) ? n.key_len : random.between(1, n.key_len);
    const Tensor chosen(DType::int32, {rows}, [&] { return random.between(0, n.query_len - 1); });
    Values counts(rows);
    for (int64_t query = 0; query < n.query_len; ++query) ++counts[query * rows / n.query_len];
    Values pooled(n.batch * n.heads * rows * columns);
    Values picked = pooled;
    for (int64_t head = 0; head < n.batch * n.heads; ++head) {
      const auto add_row = [&](Values& sums, int64_t row, int64_t query, double share) {
        for (int64_t key = 0; key < n.key_len; ++key) {
          sums[(head * rows + row) * columns + key * columns / n.key_len] +=
              share * exact[(head * n.query_len + query) * n.key_len + key];
        }
      };
      for (int64_t query = 0; query < n.query_len; ++query) {
        add_row(pooled, query * rows / n.query_len, query, 1 / counts[query * rows / n.query_len]);
      }
      for (int64_t row = 0; row < rows; ++row)
        add_row(picked, row, std::lround(chosen.at({row})), 1);
    }
    const Tensor out = weighed.result({rows, columns}, random);
    attention_weights(call.q, call.k, out, call.options());
    ASSERT_TRUE(near(out.values(), pooled, weighed.tolerance()));
    attention_weights(call.q, call.k, chosen, out, call.options());
    ASSERT_TRUE(near(out.values(), picked, weighed.tolerance()));
  }
}

TEST_P(Inspection, StatisticsMatchTheReference) {
  for (int seed = 0; seed < cases(60); ++seed) {
    Random random(1000 + seed);
    const Weighed weighed(random_case(random, light() ? 80 : 150));
    const auto& [call, n, exact] = weighed;
    SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << call);
    const Tensor targets(DType::int64, {n.query_len, 2},
                         [&] { return random.between(-1, n.key_len); });
    const Tensor top_keys(DType::int32, {n.batch, n.heads, n.query_len, 3});
    const Tensor found[] = {
        weighed.result({n.query_len}, random), weighed.result({n.query_len}, random),
        weighed.result({n.key_len}, random), weighed.result({n.query_len, 3}, random),
        weighed.result({n.query_len, 2}, random)};
    attention_stats(call.q, call.k,
                    {found[0], found[1], found[2], top_keys, found[3], targets, found[4]},
                    call.options());

    Values entropy, distance, received(n.batch * n.heads * n.key_len), top, on_targets, on_top_keys;
    const Values keys = top_keys.values();
    for (int64_t row = 0; row < n.batch * n.heads * n.query_len; ++row) {
      Values weights(exact.begin() + row * n.key_len, exact.begin() + (row + 1) * n.key_len);
      const auto on = [&](double given) {
        const int64_t key = std::lround(given);
        return key < 0 || key >= std::ssize(weights) ? 0 : weights[key];
      };
      const int64_t query = row % n.query_len;
      const double position =
          static_cast<double>(query) + (call.query_offset
                                            ? call.query_offset->at({row / n.query_len / n.heads})
                                            : static_cast<double>(n.key_len - n.query_len));
      const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
      entropy.push_back(0);
      distance.push_back(0);
      for (int key = 0; key < n.key_len; ++key) {
        if (weights[key] == 0) continue;
        entropy.back() -= weights[key] * std::log(weights[key]);
        distance.back() += weights[key] * std::abs(position - key) / total;
        received[row / n.query_len * n.key_len + key] += weights[key];
      }
      for (const int64_t target : {0, 1}) on_targets.push_back(on(targets.at({query, target})));
      for (const int64_t place : {0, 1, 2}) on_top_keys.push_back(on(keys[3 * row + place]));
      weights.resize(n.key_len + 3);
      std::ranges::sort(weights, std::greater());
      top.insert(top.end(), weights.begin(), weights.begin() + 3);
    }
    const double tolerance = weighed.tolerance();
    ASSERT_TRUE(near(found[0].values(), entropy, 5 * tolerance));
    ASSERT_TRUE(near(found[1].values(), distance, 200 * tolerance));
    ASSERT_TRUE(near(found[2].values(), received, 20 * tolerance));
    ASSERT_TRUE(near(found[3].values(), top, tolerance));
    ASSERT_TRUE(near(on_top_keys, top, tolerance));
    ASSERT_TRUE(near(found[4].values(), on_targets, tolerance));
  }
}

TEST_P(Inspection, ManyBlocksGiveTheSameBitsOnAnyThreads) {
  Random random(1);
  const int64_t length = light() ? 1100 : 3000;
  const Case call = normal_inputs(random, {.query_len = length, .key_len = length, .head_dim = 2});
  const auto results = [&](int count) {
    Threads threads(count);
    const AttentionOptions options{.window = {.left = 150, .right = 20}, .executor = &threads};
    const Tensor received(DType::float32, {1, 1, length});
    const Tensor map(DType::float32, {1, 1, 3, 7});
    attention_stats(call.q, call.k, {.received = received}, options);
    attention_weights(call.q, call.k, map, options);
    return std::pair(received.values(), map.values());
  };
  const auto [received, map] = results(1);
  EXPECT_NEAR(std::accumulate(received.begin(), received.end(), 0.0), length, 1e-2);
  EXPECT_NEAR(std::accumulate(map.begin(), map.end(), 0.0), 3, 1e-5);
  EXPECT_EQ(results(5), std::pair(received, map));
}

TEST_P(Inspection, AHiddenKeyHasNoWeightEvenBesideNaN) {
  const Case call = uniform_inputs({.query_len = 3, .key_len = 3});
  call.k.set({0, 0, 2, 0}, nan);
  call.q.set({0, 0, 0, 0}, nan);
  const Tensor out(DType::float32, {1, 1, 3, 3});
  attention_weights(call.q, call.k, out, {.causal = true});
  EXPECT_TRUE(near(out.values(), {nan, 0, 0, 0.5, 0.5, 0, nan, nan, nan}));
  const Tensor keys(DType::int32, {1, 1, 3, 3});
  attention_stats(call.q, call.k, {.top_keys = keys, .top_weights = out}, {.causal = true});
  EXPECT_EQ(keys.narrowed(2, 1, 1).values(), (Values{0, 1, -1}));
  EXPECT_EQ(refusal([&] { attention_weights(call.q, call.k, Tensor(DType::int64, {3}, 3), out); }),
            "attention_weights: an entry of rows is 3, expected 0 to 2");
}

}  // namespace
}  // namespace regard::test
