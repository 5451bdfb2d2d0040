// How a problem is cut into tasks.
#pragma once

#include "attention/problem.h"
#include "cpu/path.h"

namespace regard {

constexpr int max_block_strips = 16;

/// When the first worker runs out of tasks, the others have on average half a task left.
constexpr int64_t tasks_per_worker = 8;

/// The fewest keys in a chunk: some ten microseconds of decoding.
constexpr int64_t shortest_chunk = 512;

/// Where chunks of keys start. It does not depend on the length, so padding moves none.
struct Chunks {
  static constexpr int64_t long_chunk = 4 * shortest_chunk;

  /// Up to this key they are short, which gives decoding enough tasks. Long ones keep a long sum
  /// accurate.
  int64_t short_until = 0;

  int64_t index(int64_t key) const {
    return std::min(key, short_until) / shortest_chunk +
           std::max<int64_t>(key - short_until, 0) / long_chunk;
  }
  int64_t first_key(int64_t index) const {
    const int64_t short_ones = std::min(index, short_until / shortest_chunk);
    return short_ones * shortest_chunk + (index - short_ones) * long_chunk;
  }
  int64_t count(const KeyRange& keys) const {
    return keys.end <= keys.begin ? 0 : index(keys.end - 1) - index(keys.begin) + 1;
  }
};

/// A task: consecutive strips of one KV head, which share each tile of keys that is packed. Or, for
/// decoding, the only strips of consecutive KV heads.
struct QueryBlock {
  QueryBlock(const Problem& problem, int64_t task, int64_t sequence_index)
      : sequence(problem, sequence_index), task(task), invariant(problem.invariant) {}

  int64_t kv_head() const { return strips[0].kv_head; }
  Chunks chunks() const { return {.short_until = decodes || invariant ? 65536 : 0}; }

  Sequence sequence;
  int64_t task;
  bool invariant;
  int64_t siblings = 0;  // The blocks of this KV head, which are consecutive tasks.
  int64_t rank = 0;      // How many of them come before this one.
  KeyRange keys{.begin = 0, .end = max_length};  // Less, if its keys are split between tasks.
  // Whether a KV head has so few rows that the decode kernels take them. That decides the bits, so
  // it follows from the sequence's shape alone.
  bool decodes = false;
  bool in_int8 = false;    // Whether its strips take the int8 products, which follows likewise.
  bool prefetches = true;  // Whether those kernels prefetch their rows ahead.
  int count = 0;           // 0 for a task that has nothing to do.
  Strip strips[max_block_strips];
};

class Plan {
 public:
  /// Blocks are as large as the L2 cache holds, given `row_bytes` for each row, but smaller where
  /// that would leave any of `workers` short of tasks.
  template <class Real>
  Plan(const Problem& problem, const cpu::TileKernels<Real>& kernels, int64_t row_bytes,
       int workers)
      : problem_(problem),
        lanes_(kernels.lanes),
        strip_rows_(kernels.strip_rows),
        decode_rows_(problem.w ? 0 : kernels.decode.most_rows) {
    if (kernels.int8 != nullptr)
      int8_fewest_ = kernels.int8->fewest * (problem.head_dim + problem.value_dim < 2 * 64 ? 2 : 1);
    if (kernels.int8 != nullptr && problem.invariant) decode_rows_ = 0;
    size_blocks(row_bytes, workers);
  }

  /// Adapts the plan, if all sequences decode.
  void plan_decoding(int workers);

  /// Whether each worker should take an equal run of the tasks, the same in every call. Its own
  /// cache may then still hold their keys.
  bool is_fixed() const { return fixed_; }
  int block_heads() const { return block_heads_; }
  int strip_rows() const { return strip_rows_; }
  int block_strips() const { return block_strips_; }
  /// Of the longest sequence.
  int64_t blocks_of_a_head() const { return blocks_of_a_head_; }
  bool splits_heads() const { return blocks_of_a_head_ > 1; }
  int64_t tasks() const { return first_task(problem_.sequences()); }
  int64_t first_task(int64_t sequence) const { return blocks_before(sequence) * head_blocks_; }

  /// Neighbouring tasks read the same keys. Later queries come first, since under a causal mask
  /// they are the heaviest and the last tasks should be light.
  QueryBlock block(int64_t task) const;

 private:
  bool decodes(int64_t rows, int64_t keys) const;
  bool takes_int8(int64_t rows, int64_t keys) const;
  /// Decides `fixed_` and `cached_`, and returns the heads that a worker then has.
  int64_t fix_heads(int64_t keys, int workers);
  int64_t heads_to_join(int64_t keys, int workers) const;
  void size_blocks(int64_t row_bytes, int workers);
  /// The blocks of one KV head in all the sequences before this one.
  int64_t blocks_before(int64_t sequence) const;

  const Problem& problem_;
  int lanes_;
  int strip_rows_;
  int decode_rows_;
  int int8_fewest_ = 0;  // 0 for an exact call.
  int block_strips_ = 1;
  int block_heads_ = 1;
  int64_t head_blocks_ = problem_.kv_heads;
  int64_t blocks_of_a_head_ = 1;
  bool fixed_ = false;
  bool cached_ = false;  // Whether those keys are better not prefetched.
};

template <class Real>
Plan forward_plan(const Problem& problem, const cpu::TileKernels<Real>& kernels, int workers) {
  constexpr int64_t size = sizeof(Real);
  const int64_t query_bytes = problem.head_dim * (kernels.int8 != nullptr ? 1 : size);
  Plan plan(problem, kernels, query_bytes + problem.value_dim * size, workers);
  plan.plan_decoding(workers);
  return plan;
}

/// The blocks fix the order of the sums over queries, so they must not depend on the workers.
template <class Real>
Plan backward_plan(const Problem& problem, const cpu::TileKernels<Real>& kernels) {
  const int64_t row = 2 * problem.head_dim + problem.value_dim + cpu::tile_keys;
  return {problem, kernels, row * int64_t{sizeof(Real)}, 1};
}

/// The forward pass's cost, roughly, in multiply-adds.
double forward_operations(const Problem& problem);

}  // namespace regard
