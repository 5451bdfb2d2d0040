// A model that shared the kernels' mistake would prove nothing, so NVIDIA's own tables judge it.
#include "cuda/layouts.h"

#include <gtest/gtest.h>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

namespace regard::test {
namespace {

/// CuTe numbers the cells of (M, K), (N, K) and (M, N) down their columns.
template <class Operation>
void expect_layouts_of() {
  using Traits = cute::MMA_Traits<Operation>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < 8; ++element) {
      const int a = typename Traits::ALayout{}(lane, element);
      EXPECT_EQ(left_operand_cell(lane, element), (Cell{a % 16, a / 16}));
    }
    for (int element = 0; element < 4; ++element) {
      const int b = typename Traits::BLayout{}(lane, element);
      const int c = typename Traits::CLayout{}(lane, element);
      EXPECT_EQ(right_operand_cell(lane, element), (Cell{b / 8, b % 8}));
      EXPECT_EQ(sum_cell(lane, element), (Cell{c % 16, c / 16}));
    }
  }
}

TEST(Layouts, TheProductsAreCutes) {
  expect_layouts_of<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  expect_layouts_of<cute::SM80_16x8x16_F32F16F16F32_TN>();
}

/// These layouts count bits.
template <class Operation>
void expect_loads_of(bool transposed) {
  using Traits = cute::Copy_Traits<Operation>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < 8; ++element) {
      const Cell cell = loaded_cell(lane, element, transposed);
      const int source = typename Traits::SrcLayout{}(cell.row, 16 * cell.column);
      const int destination = typename Traits::DstLayout{}(lane, 16 * element);
      EXPECT_EQ(source, destination);
    }
  }
}

TEST(Layouts, TheLoadsAreCutes) {
  expect_loads_of<cute::SM75_U32x4_LDSM_N>(false);
  expect_loads_of<cute::SM75_U16x8_LDSM_T>(true);
}

}  // namespace
}  // namespace regard::test
