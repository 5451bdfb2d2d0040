#include <cmath>
#include <limits>
#include <vector>

#include "base/elements.h"
#include "base/os/float_mode.h"
#include "base/os/system.h"
#include "regard/cpu.h"
#include "support/targets.h"

namespace regard::test {
namespace {

constexpr float inf = infinity<float>;
constexpr float nan = std::numeric_limits<float>::quiet_NaN();

class Kernel : public OnEveryTarget {
 protected:
  /// Puts `values` through a kernel that works on tiles, one key of the first lanes at a time.
  template <class Pass>
  static std::vector<float> through(std::vector<float> values, const Pass& pass) {
    for (std::size_t first = 0; first < values.size(); first += kernels().lanes) {
      float tile[cpu::max_strip_rows] = {};
      const std::size_t count = std::min<std::size_t>(kernels().lanes, values.size() - first);
      std::copy_n(&values[first], count, tile);
      pass(cpu::ScoreTile<float>{.data = tile, .keys = {.begin = 0, .end = 1}, .vectors = 1});
      std::copy_n(tile, count, &values[first]);
    }
    return values;
  }

  static std::vector<float> exp(const std::vector<float>& values) {
    return through(values, [](const cpu::ScoreTile<float>& tile) {
      const KernelFloatMode mode;
      float state[3][cpu::max_strip_rows] = {};
      kernels().absorb(tile, {.max = state[0], .sum = state[1], .rescale = state[2]});
    });
  }

  static std::vector<float> tanh(const std::vector<float>& values) {
    return through(values,
                   [](const cpu::ScoreTile<float>& tile) { kernels().passes.softcap(tile, 1); });
  }

  template <class Element>
  static std::vector<Element> narrowed(const std::vector<float>& values, DType dtype) {
    std::vector<Element> elements(values.size());
    kernels().store_rows(
        values.data(), {.begin = 0, .end = 1}, 1, false,
        {.data = reinterpret_cast<std::byte*>(elements.data()),
         .row_stride = 0,
         .format = {.dtype = dtype, .width = static_cast<int>(values.size()), .column_stride = 2}});
    return elements;
  }

  /// Every value widens exactly, and the floats at and beside each midpoint round the right way.
  template <class Element>
  static void check_conversions(DType dtype, int mantissa_bits, int bias, int infinity_bits) {
    const auto exact = [&](int bits) {
      const int exponent = bits >> mantissa_bits;
      const int mantissa = bits % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
      return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
    };
    for (int bits = 0; bits < infinity_bits;
         bits += light() && bits < infinity_bits - 40 ? 37 : 1) {
      const auto value = static_cast<float>(exact(bits));
      const auto middle = static_cast<float>((exact(bits) + exact(bits + 1)) / 2);
      std::vector<float> values{
          value, -value, std::nextafter(middle, 0.0F), middle, std::nextafter(middle, inf),
          inf,   nan};
      values.resize(cpu::max_lanes);
      const auto elements = narrowed<Element>(values, dtype);
      const int expected[] = {
          bits, bits == 0 ? 0 : bits | 0x8000, bits, bits + bits % 2, bits + 1, infinity_bits};
      for (int index = 0; index < 6; ++index) {
        ASSERT_EQ(elements[index].bits, expected[index]) << index;
      }

      float widened[cpu::max_lanes] = {};
      kernels().add_row(reinterpret_cast<const std::byte*>(elements.data()),
                        {.dtype = dtype, .width = cpu::max_lanes, .column_stride = 2}, 1, widened);
      ASSERT_EQ(widened[1], -value);
      ASSERT_EQ(widened[5], inf);
      ASSERT_TRUE(std::isnan(widened[6]));
    }
  }
};

INSTANTIATE_TEST_SUITE_P(On, Kernel, testing::ValuesIn(tested_targets()),
                         testing::PrintToStringParamName());

std::vector<float> geometric(float first, float last, int count) {
  std::vector<float> values(count);
  for (int index = 0; index < count; ++index) {
    values[index] =
        first * std::pow(last / first, static_cast<float>(index) / static_cast<float>(count));
  }
  return values;
}

TEST_P(Kernel, ExpIsAsAccurateAsItsArgument) {
  const std::vector<float> x = geometric(-1e-6F, -87, 20000);
  const std::vector<float> y = exp(x);
  for (std::size_t i = 0; i < x.size(); ++i) {
    ASSERT_NEAR(y[i] / std::exp(double{x[i]}), 1, 2e-7 - 8e-8 * x[i]) << x[i];
  }
}

TEST_P(Kernel, ExpIsExactAtItsEnds) {
  EXPECT_EQ(exp({0, -88, -200, -3e38F, -inf}), (std::vector<float>{1, 0, 0, 0, 0}));
  EXPECT_TRUE(std::isnan(exp({nan})[0]));
}

TEST_P(Kernel, TanhIsAccurateRelativeToItsResult) {
  for (const float sign : {1.0F, -1.0F}) {
    const std::vector<float> x = geometric(sign * 1e-12F, sign * 100, 20000);
    const std::vector<float> y = tanh(x);
    for (std::size_t i = 0; i < x.size(); ++i) {
      ASSERT_NEAR(y[i] / std::tanh(double{x[i]}), 1, 4e-7) << x[i];
    }
  }
  EXPECT_EQ(tanh({0, inf, -inf}), (std::vector<float>{0, 1, -1}));
  EXPECT_TRUE(std::isnan(tanh({nan})[0]));
}

TEST_P(Kernel, SixteenBitConversionsRoundToNearestEven) {
  check_conversions<Float16>(DType::float16, 10, 15, 0x7c00);
  check_conversions<BFloat16>(DType::bfloat16, 7, 127, 0x7f80);
}

TEST(Dispatch, APairOfFormatsWithoutAProductIsAnError) {
  EXPECT_THROW(cpu::tile_kernels<float>(formats::float32, formats::float64), std::invalid_argument);
  EXPECT_THROW(cpu::active_path().find<cpu::PanelProducts>(formats::float32, formats::int8),
               std::invalid_argument);
  EXPECT_THROW(format_of(DType::int32), std::invalid_argument);
  const std::byte element[8]{};
  EXPECT_THROW(read_real<float>(element, DType::int32), std::invalid_argument);
}

/// Otherwise a later target's product would get strips of another size.
TEST(Dispatch, EveryTargetWithKernelsHasTheRowsOfTheLast) {
  for (const cpu::Target* target : cpu::compiled_targets()) {
    if (target->kernels != nullptr) {
      EXPECT_NO_THROW(
          cpu::Path({target}).find<cpu::Int8Kernels<float>>(formats::int8, formats::int8));
    }
    for (const cpu::ProductRow& row : cpu::scalar_target.products) {
      if (target->kernels == nullptr ||
          !std::holds_alternative<const cpu::TileProducts<float>*>(row.product))
        continue;
      EXPECT_NO_THROW(cpu::Path({target}).find<cpu::TileProducts<float>>(*row.left, *row.right));
    }
  }
}

TEST(Dispatch, TheWidestPathIsTheDefault) {
  const CpuInfo info = cpu_info();
  EXPECT_EQ(info.isa, info.available.front());
  EXPECT_EQ(info.available.back(), "scalar");
  // Under an emulator, the CPU model fixes the answer.
  if (const std::string widest = environment("REGARD_TEST_WIDEST"); !widest.empty()) {
    EXPECT_EQ(info.isa, widest);
  }
}

}  // namespace
}  // namespace regard::test
