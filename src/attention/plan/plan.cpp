#include "attention/plan/plan.h"

#include <algorithm>
#include <ranges>

namespace regard {
namespace {

// Half of the smallest L2 cache among current server CPUs. The rest is for keys and values.
// On Zen 3, 128 KB was 5% slower and 384 KB no faster. On Ice Lake, 512 KB was up to 7% slower.
constexpr int64_t block_bytes = int64_t{256} * 1024;

// Of keys and values for one worker: about the largest L2 cache.
constexpr int64_t cached_bytes = int64_t{5} << 19;

// A worker's cache still keeps a useful part of this much, and a slow worker delays the call by no
// more than a fraction of a millisecond.
constexpr int64_t partly_cached_bytes = 4 * cached_bytes;

}  // namespace

void Plan::size_blocks(int64_t row_bytes, int workers) {
  const Problem& problem = problem_;
  const int strip_rows = strip_rows_;
  const int64_t head_strips = ceil_div(problem.query_len * problem.group(), strip_rows);
  const int64_t all_strips =
      head_strips * problem.kv_heads * (problem.packed() ? 1 : problem.sequences());
  int64_t most = block_bytes / (row_bytes * strip_rows);
  if (workers > 1) most = std::min(most, all_strips / (workers * tasks_per_worker));
  const int64_t longest = ceil_div(problem.longest_query_len() * problem.group(), strip_rows);
  block_strips_ =
      static_cast<int>(std::max<int64_t>(std::min({most, longest, int64_t{max_block_strips}}), 1));
  blocks_of_a_head_ = std::max<int64_t>(ceil_div(longest, block_strips_), 1);
}

/// A strip costs more to set up, but a row of the decode kernels more for its first keys.
bool Plan::decodes(int64_t rows, int64_t keys) const {
  return rows <= (keys > cpu::tile_keys ? decode_rows_ : std::min(decode_rows_, lanes_ / 2));
}

bool Plan::takes_int8(int64_t rows, int64_t keys) const {
  const int64_t seen = std::min(keys, problem_.left + problem_.right + 1);
  return int8_fewest_ > 0 && (problem_.invariant || std::min(rows, seen) >= int8_fewest_);
}

void Plan::plan_decoding(int workers) {
  const Problem& problem = problem_;
  // Where lengths differ, all sequences must decode.
  if (!decodes(problem.longest_query_len() * problem.group(), problem.shortest_key_len())) return;
  const int64_t keys = problem.longest_key_len();
  const int64_t own_heads = fix_heads(keys, workers);

  // A block of several heads reads longer runs of memory if they lie interleaved, and has less to
  // set up if they are short.
  constexpr int64_t long_run = 256;  // Rows. Zen 5 reads runs of 64 a fifth slower.
  const InputSlice& k = problem.k.first();
  if (keys > shortest_chunk && std::abs(k.head_stride) >= long_run * std::abs(k.row_stride)) return;
  block_heads_ = static_cast<int>(
      std::min<int64_t>(fixed_ ? own_heads : heads_to_join(keys, workers), max_block_strips));
  block_strips_ = block_heads_;
  head_blocks_ = ceil_div(problem.kv_heads, block_heads_);
}

int64_t Plan::fix_heads(int64_t keys, int workers) {
  const int64_t sequences = problem_.sequences();
  if (sequences == 0 || sequences > workers || (sequences > 1 && problem_.ragged())) return 0;
  const int64_t own_heads = ceil_div(problem_.kv_heads, workers / sequences);
  const int64_t own_bytes = own_heads * keys * (problem_.head_dim + problem_.value_dim) *
                            size_of(problem_.k.first().dtype);
  const double busy =
      static_cast<double>(sequences * problem_.kv_heads) / static_cast<double>(own_heads * workers);
  if (own_heads > max_block_strips) return 0;
  cached_ = own_bytes <= cached_bytes && busy >= 0.8;
  fixed_ = cached_ || (own_bytes <= partly_cached_bytes && busy == 1);
  // A lone row of float32 reads its keys as fast as the last cache gives them.
  cached_ |= fixed_ && problem_.query_len * problem_.group() == 1 && problem_.pages == nullptr &&
             problem_.k.first().dtype == DType::float32;
  return own_heads;
}

/// As many as leave enough tasks. A small call gets as few as one for each worker, since claiming
/// one costs as much as a tile.
int64_t Plan::heads_to_join(int64_t keys, int workers) const {
  if (workers == 1) return problem_.kv_heads;
  const int64_t chunks =
      std::max<int64_t>(problem_.sequences() * ceil_div(keys, shortest_chunk), 1);
  const int64_t all_keys = chunks * std::min(keys, shortest_chunk) * problem_.kv_heads;
  const int64_t tasks =
      workers * std::clamp<int64_t>(all_keys / (workers * 2 * shortest_chunk), 1, tasks_per_worker);
  return ceil_div(problem_.kv_heads, ceil_div(tasks, chunks));
}

int64_t Plan::blocks_before(int64_t sequence) const {
  if (!problem_.packed()) return sequence * blocks_of_a_head_;
  const int64_t block_rows = int64_t{block_strips_} * strip_rows_;
  // Allowing each sequence one spare block makes this a formula, and the plan needs no table.
  return problem_.q_offsets.integer(sequence, problem_.batch) * problem_.group() / block_rows +
         sequence;
}

QueryBlock Plan::block(int64_t task) const {
  const int64_t index =
      problem_.packed() ? *std::ranges::partition_point(
                              std::views::iota(int64_t{0}, problem_.sequences()),
                              [&](int64_t sequence) { return first_task(sequence + 1) <= task; })
                        : task / first_task(1);
  const int64_t blocks = blocks_before(index + 1) - blocks_before(index);
  const int64_t local = task - first_task(index);

  QueryBlock block(problem_, task, index);
  const int64_t group = problem_.group();
  const int64_t rows = block.sequence.query_len * group;
  const int64_t strips = ceil_div(rows, strip_rows_);
  block.siblings = ceil_div(strips, block_strips_);
  block.rank = local % blocks;
  block.decodes = decodes(rows, block.sequence.key_len);
  block.in_int8 = takes_int8(rows, block.sequence.key_len);
  block.prefetches = !cached_;
  if (block.rank >= block.siblings) return block;

  // A head's blocks are of even size, and depend on no other sequence.
  const auto boundary = [&](int64_t number) {
    return number * (strips / block.siblings) + std::min(number, strips % block.siblings);
  };
  const int64_t number = block.siblings - 1 - block.rank;
  const int64_t first_head = local / blocks * block_heads_;
  for (int64_t head = first_head; head < std::min(first_head + block_heads_, problem_.kv_heads);
       ++head) {
    for (int64_t strip = boundary(number); strip < boundary(number + 1); ++strip) {
      const int64_t first_row = strip * strip_rows_;
      const int64_t count = std::min<int64_t>(strip_rows_, rows - first_row);
      block.strips[block.count++] = {.kv_head = head,
                                     .group = group,
                                     .index = strip,
                                     .first_query = first_row / group,
                                     .last_query = (first_row + count - 1) / group,
                                     .first_member = first_row % group,
                                     .rows = static_cast<int>(count),
                                     .vectors = static_cast<int>(ceil_div(count, lanes_))};
    }
  }
  return block;
}

double forward_operations(const Problem& problem) {
  // Reading a key costs as much as a few more rows do, and writing a row as a few more keys.
  const auto rows = static_cast<double>(problem.query_len * problem.group());
  const auto keys =
      static_cast<double>(std::min(problem.key_len, problem.left + problem.right + 1));
  const auto heads =
      static_cast<double>(problem.kv_heads * (problem.packed() ? 1 : problem.sequences()));
  const int per_channel = problem.w ? 16 : 1;  // A tanh, or a product.
  const double setting_up = 3e4 + 3e3 * rows;
  return heads * (setting_up +
                  (rows + 8) * (keys + 4) * (per_channel * problem.head_dim + problem.value_dim));
}

}  // namespace regard
