// Masks from a program that says whether a query sees a key.
#pragma once

#include "attention/program/program.h"
#include "regard/block_mask.h"
#include "regard/executor.h"

namespace regard {

/// What is visible of a block of scores. FlexAttention's masks are given by such blocks.
enum class BlockKind : std::int8_t { empty, partial, full };

struct MaskGrid {
  Dims shape;  // (B, H, Lq, Lk)
  int64_t block_queries;
  int64_t block_keys;
  /// int8 (B, H, rows, columns), which covers `shape`. B and H may be 1 when it is read.
  View kinds;
  bool wide;  // Whether the program needs float64.
};

/// Fills in the kinds. As in PyTorch, a block that an edge cuts off is never full.
void classify_blocks(const Program& program, const MaskGrid& grid, Executor& executor);

/// The program runs only on the partial blocks.
BlockMask mask_from_blocks(const Program& program, const MaskGrid& grid);

}  // namespace regard
