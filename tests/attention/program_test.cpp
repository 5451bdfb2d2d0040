// Score programs and tangents on every path. Python's tests have each operation and option.
#include "attention/program/program.h"

#include <set>

#include "attention/call.h"
#include "attention/program/mask_program.h"
#include "support/case.h"
#include "support/errors.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_KERNEL(ScorePrograms);
ON_EVERY_KERNEL(Tangents);

void expect_close(const Tensor& actual, const Values& expected, double tolerance) {
  const Values values = actual.values();
  ASSERT_EQ(values.size(), expected.size());
  double largest = 1;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  for (std::size_t at = 0; at < values.size(); ++at) {
    ASSERT_NEAR(values[at], expected[at], tolerance * largest) << "at " << at;
  }
}

/// Random q, k and v, and room for a call's results and gradients.
struct ProgramCase {
  ProgramCase(Random& random, DType dtype, int64_t heads, int64_t queries, int64_t keys)
      : q(dtype, {2, heads, queries, 8}, [&] { return random.normal(); }),
        k(dtype, {2, 2, keys, 8}, [&] { return random.normal(); }),
        v(dtype, k.shape(), [&] { return random.normal(); }),
        d_out(dtype, q.shape(), [&] { return random.normal(); }),
        out(dtype, q.shape(), nan),
        state(dtype, {2, heads, queries, 2}, nan),
        d_q(dtype, q.shape(), nan),
        d_k(dtype, k.shape(), nan),
        d_v(dtype, k.shape(), nan) {}

  Call call(const AttentionOptions& options, const Program* program = nullptr) const {
    return {Checker("test"), {.q = q, .k = k, .v = v, .program = program}, options};
  }

  void run(Call call, Gradients gradients = {}, const Direction* direction = nullptr) const {
    call.set_outputs(out, std::nullopt, state.view());
    call.forward(default_executor());
    gradients.q = d_q;
    gradients.k = d_k;
    gradients.v = d_v;
    Differentials differentials = call.differentials({out, state, d_out}, gradients);
    differentials.direction = direction;
    call.backward(differentials, default_executor());
  }

  std::vector<Values> results() const {
    return {out.values(), d_q.values(), d_k.values(), d_v.values()};
  }

  Tensor q, k, v, d_out, out, state, d_q, d_k, d_v;
};

/// score + table[head, radius - clamp(distance)] + by_key[key] · weight[0]
std::vector<Node> bias_nodes(int64_t heads, int64_t keys, int64_t radius) {
  using enum Operation;
  const auto number = [](int64_t value) {
    return Node{.operation = constant, .value = static_cast<double>(value)};
  };
  return {number(0),
          number(radius),
          number(-radius),
          {head},
          {distance},
          {minimum, {4, 1, -1}},
          {maximum, {5, 2, -1}},
          {subtract, {1, 6, -1}},
          {offset, {0, 3, -1}, 0, heads, 2 * radius + 1},
          {offset, {8, 7, -1}, 0, 2 * radius + 1, 1},
          {look_up, {9, -1, -1}},
          {key},
          {offset, {0, 11, -1}, 0, keys, 1},
          {.operation = look_up, .operands = {12, -1, -1}, .table = 1},
          {.operation = look_up, .operands = {0, -1, -1}, .table = 2},
          {multiply, {13, 14, -1}},
          {score},
          {add, {16, 10, -1}},
          {add, {17, 15, -1}}};
}

TEST_P(ScorePrograms, AgreeWithTheOptionsThatTheySpellOut) {
  constexpr int64_t radius = 20;
  for (int seed = 0; seed < cases(12); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DType dtype = random.pick({DType::float32, DType::float32, DType::float64});
    const int64_t group = random.pick({1, 1, 3, 17});
    const int64_t keys = random.between(1, 140);
    const ProgramCase call(random, dtype, 2 * group, random.between(1, 80 / group), keys);
    const Tensor table(dtype, {2 * group * (2 * radius + 1)}, [&] { return random.normal(); });
    const Tensor by_key(dtype, {keys}, [&] { return random.normal(); });
    const Tensor weight(dtype, {1}, 1.0);
    const Tensor d_table(dtype, table.shape(), nan);
    const Tensor d_by_key(dtype, {keys}, nan);
    const Tensor d_weight(dtype, {1}, nan);
    const auto by_head = [&](const Tensor& flat) {
      return View(flat.view().data(), dtype, {2 * group, 2 * radius + 1});
    };
    const AttentionOptions masks{
        .causal = random.chance(0.5), .window = {.left = 50}, .query_offset = 0};
    AttentionOptions options = masks;
    options.bias = by_key;
    options.relative_bias = by_head(table);
    call.run(call.call(options), {.bias = d_by_key, .relative_bias = by_head(d_table)});
    std::vector<Values> expected = call.results();
    expected.insert(expected.end(), {d_table.values(), d_by_key.values(), {0}});
    for (int64_t key = 0; key < keys; ++key)
      expected[6][0] += by_key.at({key}) * d_by_key.at({key});

    Program program(Checker("test"), bias_nodes(2 * group, keys, radius),
                    {{table, d_table}, {by_key, d_by_key}, {weight, d_weight}}, group);
    program.differentiate();
    call.run(call.call(masks, &program));
    program.refuse_bad_index();
    int index = 0;
    for (const Tensor& actual :
         {call.out, call.d_q, call.d_k, call.d_v, d_table, d_by_key, d_weight}) {
      expect_close(actual, expected[index++], dtype == DType::float64 ? 1e-11 : 1e-4);
    }
  }
}

TEST_P(ScorePrograms, AMaskIsExactWhateverItsBlocks) {
  using enum Operation;
  // floor(key / 3) < query + head
  const Node nodes[] = {{key},
                        {.operation = constant, .value = 3},
                        {divide, {0, 1, -1}},
                        {floor, {2, -1, -1}},
                        {query},
                        {head},
                        {add, {4, 5, -1}},
                        {less, {3, 6, -1}}};
  const Program program(Checker("test"), nodes, {}, 1);
  const Dims shape{1, 2, 70, 150};
  std::vector<std::int8_t> kinds(2 * 7 * 6);
  const MaskGrid grid{shape, 10, 25, View(kinds.data(), DType::int8, {1, 2, 7, 6}), false};
  classify_blocks(program, grid, default_executor());
  EXPECT_EQ(std::set(kinds.begin(), kinds.end()).size(), 3);
  const Tensor dense(DType::boolean, shape);
  mask_from_blocks(program, grid).read(dense);
  int64_t index = 0;
  for (const double visible : dense.values()) {
    ASSERT_EQ(visible != 0, index % 150 / 3 < index / 150 % 70 + index / 150 / 70) << index;
    ++index;
  }
}

TEST_P(ScorePrograms, AnIndexOutOfRangeReadsNothingAndIsAnError) {
  Random random(0);
  const ProgramCase call(random, DType::float32, 2, 30, 70);
  const Tensor table(DType::float32, {6});
  const Tensor by_key(DType::float32, {69});
  const Program program(Checker("test"), bias_nodes(2, 69, 1), {{table}, {by_key}, {table}}, 1);
  Call forward = call.call({}, &program);
  forward.set_outputs(call.out, std::nullopt, std::nullopt);
  forward.forward(default_executor());
  EXPECT_TRUE(refusal<std::out_of_range>([&] {
                program.refuse_bad_index();
              }).starts_with("test: an index is out of range for a captured tensor of 69"));
}

TEST_P(Tangents, OfTheOutputAndOfTheGradientsAreTheirFiniteDifferences) {
  constexpr double small = 1e-5;
  for (int seed = 0; seed < cases(8); ++seed) {
    SCOPED_TRACE(seed);
    Random sizes(seed);
    const auto make = [&, heads = sizes.pick({2, 6}), queries = sizes.pick({1, 30, 70}),
                       keys = sizes.between(1, 140)](int salt, DType dtype) {
      Random random(2 * seed + salt);
      return ProgramCase(random, dtype, heads, queries, keys);
    };
    AttentionOptions options{
        .causal = sizes.chance(0.5), .dropout = sizes.pick({0.0, 0.2}), .seed = 1};
    if (sizes.chance(0.5)) options.softcap = 2;
    const ProgramCase moved = make(1, DType::float32);
    std::vector<Values> sides[2];
    for (const int side : {0, 1}) {
      const ProgramCase near = make(0, DType::float64);
      for (const auto member : {&ProgramCase::q, &ProgramCase::k, &ProgramCase::v}) {
        Values values = (near.*member).values();
        std::ranges::transform(
            values, (moved.*member).values(), values.begin(),
            [&](double x, double step) { return x + (side == 0 ? small : -small) * step; });
        (near.*member).assign(values);
      }
      near.run(near.call(options));
      sides[side] = near.results();
    }

    const ProgramCase point = make(0, DType::float32);
    const Call call = point.call(options);
    point.run(call);
    const Tensor lse(DType::float32, drop_last(point.q.shape(), 1), nan);
    Call direction = moved.call({});
    direction.set_outputs(moved.out, lse.view(), std::nullopt);
    call.tangent(direction, point.out, point.state, default_executor());
    const Direction along = call.along(direction, moved.out, lse);
    point.run(call, {}, &along);
    int index = 0;
    for (const Tensor& actual : {moved.out, point.d_q, point.d_k, point.d_v}) {
      Values slopes = sides[0][index];
      std::ranges::transform(slopes, sides[1][index++], slopes.begin(),
                             [](double up, double down) { return (up - down) / (2 * small); });
      expect_close(actual, slopes, 1e-4);
    }
  }
}

}  // namespace
}  // namespace regard::test
