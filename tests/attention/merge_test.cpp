#include "regard/merge.h"

#include <limits>

#include "base/elements.h"
#include "support/bound.h"
#include "support/targets.h"

namespace regard::test {
namespace {

/// Attention over the keys between each two `cuts`, merged through states or log-sum-exps.
Result in_parts(const Case& call, const std::vector<int64_t>& cuts, bool states, Random& random) {
  const Sizes n = call.sizes();
  const Dims rows{n.batch, n.heads, n.query_len};
  std::vector<Tensor> outputs;
  std::vector<Tensor> lses;
  for (std::size_t part = 0; part + 1 < cuts.size(); ++part) {
    outputs.push_back(Tensor(call.q.dtype(), concat(rows, {n.value_dim})).scrambled(random));
    lses.push_back(
        Tensor(sum_type(call.q.dtype()), states ? concat(rows, {2}) : rows).scrambled(random));
    AttentionOptions options = call.options();
    options.query_offset = n.key_len - n.query_len - cuts[part];
    if (part > 0) options.sinks.reset();
    (states ? options.state : options.lse) = lses.back().view();
    const int64_t count = cuts[part + 1] - cuts[part];
    attention(call.q, call.k.narrowed(2, cuts[part], count), call.v.narrowed(2, cuts[part], count),
              outputs.back(), options);
  }
  const std::vector<ConstView> output_views(outputs.begin(), outputs.end());
  const std::vector<ConstView> lse_views(lses.begin(), lses.end());
  merge(output_views, lse_views, outputs[0], lses[0]);
  return {.out = outputs[0].values(), .lse = lses[0].values()};
}

ON_EVERY_TARGET(Merge);

TEST_P(Merge, PartsGiveTheWholeInPlace) {
  for (const DType dtype : floating_types) {
    Random random(1);
    Case call = normal_inputs(
        random,
        {.batch = 2, .heads = 4, .kv_heads = 2, .query_len = 37, .key_len = 30, .value_dim = 21},
        dtype);
    call.causal = true;
    EXPECT_TRUE(matches_reference(call, in_parts(call, {0, 11, 11, 25, 30}, false, random)));
    call.sinks = Tensor(DType::float32, {4}, {0, 1, -2, 3});
    EXPECT_TRUE(matches_reference(call, in_parts(call, {0, 11, 30}, false, random)));
  }
}

TEST_P(Merge, StatesStayExactUnderAHugeBias) {
  Random random(2);
  Case call = uniform_inputs({.key_len = 4});
  call.bias = Tensor(DType::float32, {1}, std::numeric_limits<float>::lowest());
  const Result merged = in_parts(call, {0, 1, 4}, true, random);
  EXPECT_TRUE(near(first_column(merged.out), {2.5}));
  EXPECT_TRUE(near(merged.lse, {std::numeric_limits<float>::lowest(), 4}));
}

TEST_P(Merge, AnInfiniteLogSumExpMarksAnEmptyPartAndNanSpreads) {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  const Tensor first(DType::float32, {4, 1}, {5, 5, nan, 5});
  const Tensor second(DType::float32, {4, 1}, {nan, nan, nan, 5});
  const Tensor first_lse(DType::float32, {4}, {1, 1, -inf, 1});
  const Tensor second_lse(DType::float32, {4}, {-inf, inf, -inf, nan});
  const Tensor out(DType::float32, {4, 1});
  const Tensor lse(DType::float32, {4});
  merge(std::vector<ConstView>{first, second}, std::vector<ConstView>{first_lse, second_lse}, out,
        lse);
  EXPECT_TRUE(near(out.values(), {5, 5, 0, nan}));
  EXPECT_TRUE(near(lse.values(), {1, 1, -inf, nan}));
}

}  // namespace
}  // namespace regard::test
