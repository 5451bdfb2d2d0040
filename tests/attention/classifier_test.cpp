// Hidden tiles cost nothing. These tests count the keys that are scored, not seconds.
#include <atomic>

#include "base/elements.h"
#include "support/case.h"
#include "support/targets.h"

namespace regard::test {
namespace {

/// The portable target, with two of its kernels counting their work.
class Work : public testing::Test {
 protected:
  static constexpr int64_t length = 512;
  static inline std::atomic<int64_t> scored;
  static inline std::atomic<int64_t> masked;

  void SetUp() override {
    kernels_.absorb = [](const cpu::ScoreTile<float>& tile, const cpu::Softmax<float>& softmax) {
      scored += pairs(tile);
      cpu::scalar_target.kernels->absorb(tile, softmax);
    };
    kernels_.passes.hide = [](const cpu::ScoreTile<float>& tile, const std::uint64_t* visible) {
      masked += pairs(tile);
      cpu::scalar_target.kernels->passes.hide(tile, visible);
    };
    target_.kernels = &kernels_;
    cpu::use_path(&path_.emplace(std::vector<const cpu::Target*>{&target_}));
  }
  void TearDown() override { cpu::use_path(nullptr); }

  static int64_t pairs(const cpu::ScoreTile<float>& tile) {
    return int64_t{tile.keys.size()} * tile.vectors * cpu::scalar_target.kernels->lanes;
  }

  /// The pairs scored for each query.
  int64_t keys_scored() const {
    scored = 0;
    masked = 0;
    call.run();
    return scored / (2 * length);
  }

  static Tensor band(DType dtype, double inside, double outside) {
    return {dtype, {length, length}, [=, flat = int64_t{-1}]() mutable {
              ++flat;
              const int64_t behind = flat / length - flat % length;
              return behind >= 0 && behind < 32 ? inside : outside;
            }};
  }

  Case call = uniform_inputs(
      {.heads = 2, .kv_heads = 2, .query_len = length, .key_len = length, .head_dim = 1});

 private:
  cpu::Kernels<float> kernels_ = *cpu::scalar_target.kernels;
  cpu::Target target_ = cpu::scalar_target;
  std::optional<cpu::Path> path_;
};

TEST_F(Work, FullTilesAreNeverMasked) {
  call.mask = Tensor(DType::boolean, {length, length}, 1);
  EXPECT_EQ(keys_scored(), length);
  EXPECT_EQ(masked, 0);
}

TEST_F(Work, ACausalMaskHalvesIt) {
  call.causal = true;
  EXPECT_EQ(keys_scored(), length / 2 + 8);
  EXPECT_LT(masked, scored / 6);
}

TEST_F(Work, PaddingIsSkippedToTheKey) {
  call.key_lengths = Tensor(DType::int32, {1}, 100);
  EXPECT_EQ(keys_scored(), 100);
  call.key_lengths.reset();
  call.mask =
      Tensor(DType::boolean, {length}, [key = 0]() mutable { return key++ >= length - 100; });
  EXPECT_EQ(keys_scored(), 100);
  EXPECT_EQ(masked, 0);
}

TEST_F(Work, ADenseMaskCostsWhatItsWindowDoes) {
  call.window = {.left = 31, .right = 0};
  const int64_t window = keys_scored();
  EXPECT_LT(window, 32 + 16);
  call.window = {};
  call.mask = band(DType::boolean, 1, 0);
  EXPECT_EQ(keys_scored(), window);
}

TEST_F(Work, ABiasOfMinusInfinitySkipsWholeTiles) {
  for (const DType dtype : floating_types) {
    call.bias = band(dtype, 0.5, -infinity<double>);
    EXPECT_LE(keys_scored(), 96);
  }
}

}  // namespace
}  // namespace regard::test
