// The forward pass, as in FlashAttention 2. A block has some rows of one KV head, in the order of a
// strip's, and each warp keeps its own rows' softmax and sums in registers. V loads while the
// scores are made, and the next K while the values are summed.
#pragma once

#include "cuda/kernels/products.h"
#include "cuda/kernels/scores.h"

namespace regard::cuda {

template <DType Type, int Width, bool General>
class Forward {
  static constexpr int rows = forward_rows(General);
  static constexpr int parts = rows / block_rows;  // Of 16 rows, in a warp.
  /// In a step. A whole tile's scores and 128 channels of sums, for 32 rows, would spill.
  static constexpr int keys = Width == 128 && !General ? tile_keys / 2 : tile_keys;
  static constexpr uint64_t pairs = 0x0303030303030303;
  using Queries = Tile<rows, Width>;
  using Keys = Tile<keys, Width>;
  using Scores = Sums[parts][keys / 8];

 public:
  static constexpr int shared_bytes = Queries::bytes + 2 * Keys::bytes;

  REGARD_DEVICE static void run(const Job& job) {
    const bool packed{job.q_offsets};
    const auto blocks =
        static_cast<int>(blocks_over(job, packed, int64_t{job.query_len} * job.group, rows));
    int number = block_index();
    const int split = take_digit(number, job.splits);
    // Under a causal mask the last blocks take longest, so they go first.
    const int block = blocks - 1 - take_digit(number, blocks);
    const Placed placed = place_block(job, job.q_offsets, job.query_len, job.group, rows, block);
    const Sequence sequence(job, placed.sequence);
    const int64_t first_row = int64_t{placed.block} * rows;
    if (first_row >= int64_t{sequence.query_len} * job.group) return;
    Forward(job, sequence, number, first_row).attend(split);
  }

 private:
  REGARD_DEVICE Forward(const Job& job, const Sequence& sequence, int kv_head, int64_t first_row)
      : job_(job),
        sequence_(sequence),
        kv_head_(kv_head),
        first_query_(static_cast<int>(first_row / job.group)),
        first_member_(static_cast<int>(first_row % job.group)),
        count_(static_cast<int>(
            least<int64_t>(int64_t{sequence.query_len} * job.group - first_row, rows))) {}

  REGARD_DEVICE void attend(int split) {
    const Visibility visibility{job_, sequence_};
    const Range queries{first_query_, query_of(count_ - 1)};
    const auto classify = [&](int index) {
      const int first_head = here(kv_head_) * job_.group;
      return visibility.seen({first_head, first_head + job_.group - 1}, queries, index * keys,
                             keys);
    };
    const int first = visibility.begin(queries.first) / keys;
    const int end = steps_to(visibility.end(queries.last), keys);
    const int each = steps_to(end - first, job_.splits);
    Walk walk(first + split * each, least(first + (split + 1) * each, end));

    Step step = walk.next(classify);
    if (step) {
      q().load([&](int row) { return row_in(job_.q, row); }, job_.head_dim, aligned());
      load(k(), job_.k, job_.head_dim, step);
    }
    // In decoding, most warps only help to load.
    const bool works = !General || warp_index() * 16 < count_;
    while (step) {
      wait_for_copies();
      barrier();
      load(v(), job_.v, job_.value_dim, step);
      // These come before the scores, which leave few registers.
      const Step next = walk.next(classify);
      const uint64_t visible = step.partial ? visible_keys(step) : 0;
      Scores scores;
      if (works) multiply_rows<Type>(WarpRows<rows, Width, parts, false>(q()), k(), scores);
      wait_for_copies();
      barrier();
      if (next) load(k(), job_.k, job_.head_dim, next);
      Fragment weights[parts][keys / 16];
      REGARD_UNROLLED
      for (int part = 0; part < parts; ++part) {
        if (!works) break;
        weigh(part, step, visible >> 4 * part, scores[part]);
        round_weights<Type>(scores[part], weights[part]);
      }
      if (step.partial && v().template has_non_finite<Type>()) take_out_non_finite(visible);
      if (works) add_weighted_rows<Type>(weights, v(), out_);
      step = next;
    }
    General&& job_.splits > 1 ? store_part(split) : store();
  }

  /// Bit 8n + 4 · part + element is for that one of this thread's scores.
  REGARD_DEVICE uint64_t visible_keys(Step step) const {
    uint64_t bits = 0;
    REGARD_ROLLED
    for (int i = 0; i < 2 * parts; ++i) {
      const int row = own_row(i / 2, i % 2);
      const uint64_t own = Visibility{job_, sequence_}.keys(head_of(row), query_of(row),
                                                            step.index / (tile_keys / keys)) >>
                           step.index * keys % tile_keys;
      bits |= (own >> (here(thread_index()) & 3) * 2 & pairs) << 2 * i;
    }
    return bits;
  }

  /// Turns q·k into weights, and moves the sums so far to the new maximum.
  REGARD_DEVICE void weigh(int part, Step step, uint64_t visible, Sums (&scores)[keys / 8]) {
    constexpr int n_count = keys / 8;
    if constexpr (General)
      adjust_scores<true>(job_, sequence_, place_of(part, step), scores, [](int, int, float) {});
    if (step.partial) {
      each_sum<n_count>([&](int n, int element) {
        if ((visible >> (8 * n + element) & 1) == 0) scores[n][element] = -infinite;
      });
    }
    RowState(&states)[2] = states_[part];
    float tops[] = {states[0].max, states[1].max};
    each_sum<n_count>([&](int n, int element) {
      tops[element / 2] = fmaxf(tops[element / 2], scores[n][element]);
    });
    const float to_powers = unit() * log2_e;
    float factors[2];
    REGARD_UNROLLED
    for (int row = 0; row < 2; ++row) {
      const float top = row_max(tops[row]);
      tops[row] = top == -infinite ? 0 : top;
      factors[row] = power_of_two((states[row].max - tops[row]) * to_powers);
      states[row] = {top, states[row].sum * factors[row]};
    }
    each_sum<Width / 8>(
        [&](int n, int element) { out_[part][n][element] *= factors[element / 2]; });
    each_sum<n_count>([&](int n, int element) {
      scores[n][element] = power_of_two((scores[n][element] - tops[element / 2]) * to_powers);
      states[element / 2].sum += scores[n][element];
    });
    if (General && job_.drops) {
      QueryRows place = place_of(part, step);
      place.find_kept<keys>(job_, sequence_.index);
      each_sum<n_count>([&](int n, int element) {
        if (!place.kept(n, element)) scores[n][element] = 0;
      });
    }
  }

  /// 0 · NaN would carry a hidden value into the sums. So such values go straight to the rows that
  /// see them, and the product gets zeros.
  REGARD_DEVICE void take_out_non_finite(uint64_t visible) {
    REGARD_ROLLED
    for (int key = 0; key < keys; ++key) {
      const auto own = static_cast<uint32_t>(visible >> (key / 8 * 8 + key % 2));
      // One lane of each row has this key's bits.
      const int column = (here(thread_index()) & 3) * 2;
      uint32_t seen = column == (key & 6) ? own : 0;
      seen |= shuffle_xor(seen, 1);
      seen |= shuffle_xor(seen, 2);
      REGARD_UNROLLED
      for (int n = 0; n < Width / 8; ++n) {
        const auto word = load_shared<uint32_t>(v().at(key, n) + 2 * column);
        each_sum<parts>([&](int part, int element) {
          const float value = unpack<Type>(word >> element % 2 * 16);
          if (!(fabsf(value) < infinite) && (seen >> (4 * part + element / 2 * 2) & 1) != 0)
            out_[part][n][element] += value;
        });
      }
    }
    barrier();
    v().template clear_non_finite<Type>();
  }

  REGARD_DEVICE void store() {
    REGARD_UNROLLED
    for (int part = 0; part < parts; ++part) {
      float factors[2];
      REGARD_UNROLLED
      for (int half = 0; half < 2; ++half) {
        const int row = own_row(part, half);
        const RowState own = whole_state(part, half);
        const bool writes = row < count_ && lane_column() == 0;
        factors[half] =
            own.factor_in(own.finish(job_, sequence_, head_of(row), query_of(row), writes)) *
            job_.drop_factor;
      }
      q().template put<Type>((warp_index() * parts + part) * 16, out_[part], factors[0],
                             factors[1]);
    }
    barrier();
    q().store([&](int row) { return row_in(job_.out, row); }, job_.value_dim, aligned());
  }

  REGARD_DEVICE void store_part(int split) {
    REGARD_UNROLLED
    for (int half = 0; half < 2; ++half) {
      const RowState own = whole_state(0, half);
      std::byte* row = row_in(job_.parts, own_row(0, half));
      if (row == nullptr) continue;
      auto* to = reinterpret_cast<float*>(row + split * job_.split_stride);
      REGARD_UNROLLED
      for (int i = 0; i < Width / 4; ++i) {
        const int channel = i / 2 * 8 + lane_column() + i % 2;
        if (channel < job_.value_dim) to[channel] = out_[0][i / 2][2 * half + i % 2];
      }
      if (lane_column() == 0) *reinterpret_cast<RowState*>(to + job_.value_dim) = own;
    }
  }

  /// The plain kernel leaves the scale out of its scores, which saves a product for each.
  REGARD_DEVICE float unit() const { return General ? 1 : job_.scale; }
  REGARD_DEVICE RowState whole_state(int part, int half) const {
    return {states_[part][half].max * unit(), row_sum(states_[part][half].sum)};
  }

  REGARD_DEVICE static Queries q() { return {0}; }
  REGARD_DEVICE static Keys k() { return {Queries::bytes}; }
  REGARD_DEVICE static Keys v() { return {Queries::bytes + Keys::bytes}; }
  REGARD_DEVICE bool aligned() const { return !General || job_.aligned; }
  REGARD_DEVICE void load(Keys tile, const Array& array, int width, Step step) const {
    sequence_.load_keys<General>(job_, tile, array, kv_head_, step.index * keys, width, aligned());
  }

  REGARD_DEVICE static int own_row(int part, int half) {
    const int thread = here(thread_index()) & (block_threads - 1);
    return (thread / 32 * parts + part) * 16 + 8 * half + thread % 32 / 4;
  }
  /// Padding counts as the last row.
  REGARD_DEVICE int query_of(int row) const {
    return first_query_ + (first_member_ + least(row, count_ - 1)) / here(job_.group);
  }
  REGARD_DEVICE int head_of(int row) const {
    return kv_head_ * job_.group + (first_member_ + least(row, count_ - 1)) % here(job_.group);
  }
  REGARD_DEVICE std::byte* row_in(const Array& array, int row) const {
    return row < count_ ? sequence_.query_row(array, head_of(row), query_of(row)) : nullptr;
  }
  REGARD_DEVICE QueryRows place_of(int part, Step step) const {
    const int upper = own_row(part, 0);
    return {{head_of(upper), head_of(upper + 8)},
            {query_of(upper), query_of(upper + 8)},
            step.index * keys,
            sequence_.key_len - 1};
  }

  const Job& job_;
  Sequence sequence_;
  int kv_head_;
  int first_query_;
  int first_member_;
  int count_;
  /// Each lane has its own part of a row's sum.
  RowState states_[parts][2];
  Sums out_[parts][Width / 8]{};
};

/// Merges the parts of one row, in their order.
template <DType Type>
struct Combine {
  static constexpr int shared_bytes = 0;

  REGARD_DEVICE static void run(const Job& job) {
    int number = block_index();
    const int head = take_digit(number, job.heads);
    const Placed placed = place_block(job, job.q_offsets, job.query_len, 1, 1, number);
    const Sequence sequence(job, placed.sequence);
    const std::byte* first = sequence.query_row(job.parts, head, placed.block);
    if (first == nullptr) return;
    const auto part = [&](int split) {
      return reinterpret_cast<const float*>(first + split * job.split_stride);
    };
    const auto state = [&](int split) {
      return *reinterpret_cast<const RowState*>(part(split) + job.value_dim);
    };
    RowState keys;
    for (int split = 0; split < job.splits; ++split) keys.max = fmaxf(keys.max, state(split).max);
    for (int split = 0; split < job.splits; ++split) keys.sum += state(split).share_at(keys.max);
    const RowState all = keys.finish(job, sequence, head, placed.block, thread_index() == 0);
    for (int channel = thread_index(); channel < job.value_dim; channel += block_threads) {
      float sum = 0;
      for (int split = 0; split < job.splits; ++split)
        sum = fmaf(part(split)[channel], state(split).factor_in(all), sum);
      sequence.query_row<std::uint16_t>(job.out, head, placed.block)[channel] =
          static_cast<std::uint16_t>(pack<Type>(sum * job.drop_factor, 0));
    }
  }
};

}  // namespace regard::cuda
