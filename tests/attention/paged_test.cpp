#include <algorithm>

#include "base/elements.h"
#include "support/errors.h"
#include "support/pages.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Paged);

TEST_P(Paged, EachSequenceGetsTheBitsOfADenseCall) {
  Threads threads(3);
  for (int seed = 0; seed < cases(60); ++seed) {
    Random random(seed);
    Packed packed(random, random.pick({8, 16}));
    const Sizes& n = packed.sizes;
    Result expected;
    for (Case& one : packed.sequences) {
      one.d_out.reset();
      const Result dense = one.run();
      expected.append({.out = tokens_first(dense.out, n.heads, one.q.shape()[2], n.value_dim),
                       .lse = tokens_first(dense.lse, n.heads, one.q.shape()[2], 1)});
    }
    const Pages pages(packed, random.pick({1, 5, 16, 48, 64, 100}), random);
    const Tensor q = packed.joined(&Case::q);
    const Tensor out(q.dtype(), {q.shape()[0], n.heads, n.value_dim}, 77);
    const Tensor lse(sum_type(q.dtype()), {q.shape()[0], n.heads}, 77);
    AttentionOptions options = packed.sequences[0].options();
    options.lse = lse.view();
    options.executor = &threads;
    attention_paged_varlen(q, pages.views(), packed.offsets(&Case::q), out, options);
    EXPECT_TRUE(same_bits({out.values(), lse.values()}, expected)) << ", seed " << seed;
  }
}

class PageTableOfTwo : public testing::Test {
 protected:
  std::string attend(const AttentionOptions& options = {}) const {
    return refusal([&] { attention_paged(q, {k, v, table, lengths}, out, options); });
  }

  Tensor q{DType::float32, {2, 1, 1, 1}};
  Tensor k{DType::float32, {3, 1, 2, 1}};
  Tensor v{DType::float32, {3, 1, 2, 1}, {1, 2, 3, nan, 5, 6}};
  Tensor table{DType::int32, {2, 2}, {2, 1, 0, 99}};
  Tensor lengths{DType::int32, {2}, {3, 1}};
  Tensor out{DType::float32, {2, 1, 1, 1}, 77};
};

TEST_F(PageTableOfTwo, GivesEachSequenceItsOwnKeys) {
  EXPECT_EQ(attend({.causal = true}), "no error");
  EXPECT_TRUE(near(out.values(), {14.0 / 3, 1}));
}

TEST_F(PageTableOfTwo, RefusesPagesAndLengthsOutOfRange) {
  table.set({0, 1}, 3);
  EXPECT_EQ(attend(), "attention_paged: table[0, 1] is 3, expected one of the 3 pages, from 0");
  table.set({0, 1}, -1);
  EXPECT_EQ(attend(), "attention_paged: table[0, 1] is -1, expected one of the 3 pages, from 0");
  lengths.set({0}, 5);
  EXPECT_EQ(
      attend(),
      "attention_paged: lengths[0] is 5, expected 0 up to the 2 pages of 2 keys in a row of table");
  EXPECT_EQ(out.values(), Values(2, 77));
}

TEST_F(PageTableOfTwo, RefusesShapesTypesAndMasks) {
  EXPECT_EQ(attend({.key_lengths = ConstView(lengths.view())}),
            "attention_paged: key_lengths was given, expected none for a packed or paged batch");
  q = Tensor(DType::float64, {2, 1, 1, 1});
  EXPECT_EQ(attend(),
            "attention_paged: q has type float64, expected float32, bfloat16 or float16 for keys "
            "of type float32");
  q = Tensor(DType::float32, {3, 1, 1, 1});
  EXPECT_EQ(attend(),
            "attention_paged: q has shape (3, 1, 1, 1), expected (2, heads, length, head size) for "
            "2 sequences");
  v = Tensor(DType::float32, {2, 1, 2, 1});
  EXPECT_EQ(attend(),
            "attention_paged: k and v have shapes (3, 1, 2, 1) and (2, 1, 2, 1), expected (pages, "
            "heads, page size, head size), alike but for the last");
}

}  // namespace
}  // namespace regard::test
