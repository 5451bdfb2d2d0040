// The small kernels that run before a pass.
#pragma once

#include "cuda/kernels/visibility.h"

namespace regard::cuda {

/// Checks the integers that the host cannot read, and clears the rows past a packed batch's end.
class Prepare {
 public:
  static constexpr int shared_bytes = 0;

  REGARD_DEVICE static void run(const Job& job) {
    share(job.sequences, [&](int64_t sequence) { check(job, sequence); });
    if (job.page_table) {
      const int width = steps_to(job.key_len, job.page_size);
      share(int64_t{job.sequences} * width, [&](int64_t entry) {
        if (entry % width * job.page_size >= integer_at(job.page_lengths, entry / width)) return;
        expect(integer_at(job.page_table, entry / width, entry % width), 0, job.pages - 1,
               "table has an id that is none of the pages'");
      });
    }
    if (!job.q_offsets) return;
    const auto clear_queries = [&](const Array& array, int first, int end, auto value) {
      clear(job, job.q_offsets, job.query_len, job.heads, array, {first, end - 1}, value);
    };
    const auto clear_keys = [&](const Array& array, int width) {
      clear(job, job.k_offsets, job.key_len, job.kv_heads, array, {0, width - 1}, std::uint16_t{0});
    };
    if (job.is_backward) {
      clear_queries(job.d_q, 0, job.head_dim, std::uint16_t{0});
      clear_keys(job.d_k, job.head_dim);
      clear_keys(job.d_v, job.value_dim);
    } else {
      clear_queries(job.out, 0, job.value_dim, std::uint16_t{0});
      clear_queries(job.lse, 0, 1, -infinite);
      clear_queries(job.state, 0, 1, -infinite);
      clear_queries(job.state, 1, 2, 0.0F);
    }
  }

 private:
  template <class Visit>
  REGARD_DEVICE static void share(int64_t count, const Visit& visit) {
    for (int64_t i = block_index() * block_threads + thread_index(); i < count;
         i += block_count() * block_threads)
      visit(i);
  }

  REGARD_DEVICE static void expect(int64_t value, int64_t low, int64_t high, const char* message) {
    if (value < low || value > high) fail(message);
  }

  REGARD_DEVICE static void check(const Job& job, int64_t sequence) {
    const auto check_offsets = [&](const Array& offsets, int tokens, const char* message) {
      if (!offsets) return;
      const int64_t first = integer_at(offsets, sequence);
      expect(first, 0, sequence == 0 ? 0 : tokens, message);
      expect(integer_at(offsets, sequence + 1), first, tokens, message);
    };
    const auto check_each = [&](const Array& array, int64_t low, int64_t high,
                                const char* message) {
      if (array) expect(integer_at(array, sequence), low, high, message);
    };
    check_offsets(job.q_offsets, job.query_len,
                  "q_offsets must start at 0, never fall, and stay within the tokens");
    check_offsets(job.k_offsets, job.key_len,
                  "k_offsets must start at 0, never fall, and stay within the tokens");
    check_each(job.key_lengths, 0, job.key_len, "key_lengths must be from 0 to the number of keys");
    check_each(job.page_lengths, 0, job.key_len,
               "lengths must be from 0 to what a row of table holds");
    check_each(job.query_offsets, -INT32_MAX, INT32_MAX, "query_offset must fit in 32 bits");
  }

  template <class T>
  REGARD_DEVICE static void clear(const Job& job, const Array& offsets, int tokens, int heads,
                                  const Array& array, Range columns, T value) {
    if (!array) return;
    const int64_t first =
        least<int64_t>(most<int64_t>(integer_at(offsets, job.sequences), 0), tokens);
    const int width = columns.last - columns.first + 1;
    share((tokens - first) * heads * width, [&](int64_t i) {
      *array.at<T>(0, i / width % heads, first + i / width / heads, columns.first + i % width) =
          value;
    });
  }
};

/// A block packs 64 × 64 entries of the mask, or of the bias, into bits. Padding repeats the last
/// row and column.
template <bool OfBias>
struct MakeBitmap {
  static constexpr int shared_bytes = 0;

  REGARD_DEVICE static void run(const Job& job) {
    const Bitmap& map = OfBias ? job.bias : job.mask;
    int number = block_index();
    const int tile = take_digit(number, map.tiles);
    const int square = take_digit(number, steps_to(map.rows, 64));
    const int head = take_digit(number, map.heads);
    uint64_t any = 0;
    uint64_t all = ~uint64_t{0};
    for (int row = warp_index(); row < least(map.rows - square * 64, 64); row += block_warps) {
      const int query = square * 64 + row;
      const auto half = [&](int first) {
        const int key = least(tile * tile_keys + first + lane_index(), job.key_len - 1);
        return uint64_t{ballot(OfBias
                                   ? real_at(map.source, number, head, query, key) != -infinite
                                   : *map.source.at<std::uint8_t>(number, head, query, key) != 0)};
      };
      const uint64_t low = half(0);
      const uint64_t word = low | half(32) << 32;
      any |= word;
      all &= word;
      if (lane_index() == 0) *map.words.at<uint64_t>(number, head, query, tile) = word;
    }
    const bool shows = barrier_any(any != 0);
    const bool hides = barrier_any(~all != 0);
    if (thread_index() == 0) {
      *map.summaries.at<Seen>(number, head, square, tile) = !shows  ? Seen::none
                                                            : hides ? Seen::some
                                                                    : Seen::all;
    }
  }
};

}  // namespace regard::cuda
