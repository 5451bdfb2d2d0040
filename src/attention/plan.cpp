#include "attention/plan.h"

#include <algorithm>
#include <ranges>

namespace regard {
namespace {

// Half of the smallest L2 cache among current server CPUs. The rest is for keys and values.
// On Zen 3, 128 KB was 5% slower and 384 KB no faster.
constexpr int64_t block_bytes = int64_t{256} * 1024;

// When the first worker runs out of tasks, the others have on average half a task left.
constexpr int64_t tasks_per_worker = 8;

}  // namespace

Plan::Plan(const Problem& problem, int lanes, int strip_rows, int64_t row_bytes, int workers)
    : problem_(problem), lanes_(lanes), strip_rows_(strip_rows) {
  const int64_t head_strips = ceil_div(problem.query_len * problem.group(), strip_rows);
  const int64_t all_strips =
      head_strips * problem.kv_heads * (problem.packed() ? 1 : problem.sequences());
  int64_t most = block_bytes / (row_bytes * strip_rows);
  if (workers > 1) most = std::min(most, all_strips / (workers * tasks_per_worker));
  const int64_t longest = ceil_div(problem.longest_query_len() * problem.group(), strip_rows);
  block_strips_ =
      static_cast<int>(std::max<int64_t>(std::min({most, longest, int64_t{max_block_strips}}), 1));
  splits_heads_ = longest > block_strips_;
}

int64_t Plan::blocks_before(int64_t sequence) const {
  const int64_t block_rows = int64_t{block_strips_} * strip_rows_;
  if (!problem_.packed()) {
    return sequence * ceil_div(problem_.query_len * problem_.group(), block_rows);
  }
  // Allowing each sequence one spare block makes this a formula, and the plan needs no table.
  return problem_.q_offsets.integer(sequence, problem_.batch) * problem_.group() / block_rows +
         sequence;
}

Block Plan::block(int64_t task) const {
  const int64_t kv_heads = problem_.kv_heads;
  const int64_t index =
      problem_.packed()
          ? *std::ranges::partition_point(
                std::views::iota(int64_t{0}, problem_.sequences()),
                [&](int64_t sequence) { return blocks_before(sequence + 1) * kv_heads <= task; })
          : task / (blocks_before(1) * kv_heads);
  const int64_t blocks = blocks_before(index + 1) - blocks_before(index);
  const int64_t local = task - blocks_before(index) * kv_heads;

  Block block(problem_, task, index);
  const int64_t group = problem_.group();
  const int64_t rows = block.sequence.query_len * group;
  const int64_t strips = ceil_div(rows, strip_rows_);
  block.siblings = ceil_div(strips, block_strips_);
  block.rank = local % blocks;
  if (block.rank >= block.siblings) return block;

  // A head's blocks are of even size, and depend on no other sequence.
  const auto boundary = [&](int64_t number) {
    return number * (strips / block.siblings) + std::min(number, strips % block.siblings);
  };
  const int64_t number = block.siblings - 1 - block.rank;
  for (int64_t strip = boundary(number); strip < boundary(number + 1); ++strip) {
    const int64_t first_row = strip * strip_rows_;
    const int64_t count = std::min<int64_t>(strip_rows_, rows - first_row);
    block.strips[block.count++] = {.kv_head = local / blocks,
                                   .group = group,
                                   .index = strip,
                                   .first_query = first_row / group,
                                   .last_query = (first_row + count - 1) / group,
                                   .first_member = first_row % group,
                                   .rows = static_cast<int>(count),
                                   .vectors = static_cast<int>(ceil_div(count, lanes_))};
  }
  return block;
}

double forward_operations(const Problem& problem) {
  // A strip costs a whole vector however few its rows, and a row is written however few its keys.
  const auto rows =
      static_cast<double>(std::max<int64_t>(problem.query_len * problem.group(), cpu::max_lanes));
  const auto keys = static_cast<double>(
      std::min(problem.key_len, problem.left + problem.right + 1) + cpu::max_lanes);
  const auto heads =
      static_cast<double>(problem.kv_heads * (problem.packed() ? 1 : problem.sequences()));
  const int per_channel = problem.w ? 16 : 1;  // A tanh, or a product.
  return heads * rows * keys * (per_channel * problem.head_dim + problem.value_dim);
}

}  // namespace regard
