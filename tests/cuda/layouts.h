// Which element of a matrix each lane of a warp holds, from the PTX manual's sections on
// mma.m16n8k16 and ldmatrix. layouts_test.cpp compares them with CuTe's.
#pragma once

namespace regard::test {

struct Cell {
  int row;
  int column;
  bool operator==(const Cell&) const = default;
};

/// Of 16 × 16, for the elements 0 to 7.
constexpr Cell left_operand_cell(int lane, int element) {
  return {lane / 4 + element / 2 % 2 * 8, lane % 4 * 2 + element % 2 + element / 4 * 8};
}

/// Of 16 × 8, for the elements 0 to 3.
constexpr Cell right_operand_cell(int lane, int element) {
  return {lane % 4 * 2 + element % 2 + element / 2 * 8, lane / 4};
}

constexpr Cell sum_cell(int lane, int element) {
  return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2};
}

/// For the elements 0 to 7. The row is the lane that gave its address.
constexpr Cell loaded_cell(int lane, int element, bool transposed) {
  const int across = lane % 4 * 2 + element % 2;
  return transposed ? Cell{element / 2 * 8 + across, lane / 4}
                    : Cell{element / 2 * 8 + lane / 4, across};
}

}  // namespace regard::test
