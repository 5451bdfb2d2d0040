// Which sequence a block works on, and where that one's rows lie.
#pragma once

#include "cuda/kernels/elements.h"

namespace regard::cuda {

struct Sequence {
  int index;
  int first_query = 0;
  int first_key = 0;
  int query_len;
  int key_len;
  int key_limit;  // Keys from here on are hidden.
  int query_offset;

  REGARD_DEVICE Sequence(const Job& job, int number)
      : index(number), query_len(job.query_len), key_len(job.key_len) {
    const auto at = [&](const Array& array, int more = 0) {
      return static_cast<int>(integer_at(array, number + more));
    };
    if (job.q_offsets) {
      first_query = at(job.q_offsets);
      query_len = at(job.q_offsets, 1) - first_query;
    }
    if (job.k_offsets) {
      first_key = at(job.k_offsets);
      key_len = at(job.k_offsets, 1) - first_key;
    }
    if (job.page_lengths) key_len = at(job.page_lengths);
    key_limit = job.key_lengths ? at(job.key_lengths) : key_len;
    query_offset = job.has_query_offset ? static_cast<int>(job.query_offset) : key_len - query_len;
    if (job.query_offsets) query_offset = at(job.query_offsets);
  }

  /// Null past the last query.
  template <class T = std::byte>
  REGARD_DEVICE T* query_row(const Array& array, int head, int64_t query) const {
    return query < query_len ? array.at<T>(index, head, first_query + query) : nullptr;
  }

  template <class Tile>
  REGARD_DEVICE void load_queries(Tile tile, const Array& array, int head, int first, int width,
                                  bool aligned, uint32_t wanted = ~0U) const {
    tile.load_run(array.at(index, head, first_query + first), array.row_stride, query_len - first,
                  width, aligned, wanted);
  }

  /// Of k or v. Keys that no query sees are not read.
  template <bool MayBePaged = false, class Tile>
  REGARD_DEVICE void load_keys(const Job& job, Tile tile, const Array& array, int kv_head,
                               int first, int width, bool aligned) const {
    if (!MayBePaged || !job.page_table) {
      return tile.load_run(array.at(here(index), here(kv_head), first_key + first),
                           array.row_stride, key_limit - first, width, aligned);
    }
    tile.load(
        [&](int row) -> const std::byte* {
          const int key = first + row;
          if (key >= key_limit) return nullptr;
          return array.at(integer_at(job.page_table, index, key / job.page_size), kv_head,
                          key % job.page_size);
        },
        width, aligned);
  }
};

/// Takes the next digit off a block's number.
REGARD_DEVICE int take_digit(int& number, int base) {
  const int digit = number % base;
  number /= base;
  return digit;
}

struct Placed {
  int sequence;
  int block;
};

/// Finds one of the `blocks_over` a batch, where each token has `factor` rows. The host cannot know
/// a packed sequence's length, so each has a block to spare, which may lie past its end.
REGARD_DEVICE Placed place_block(const Job& job, const Array& offsets, int length, int factor,
                                 int rows, int number) {
  if (!offsets) {
    const auto each = static_cast<int>((int64_t{length} * factor + rows - 1) / rows);
    return {number / each, number % each};
  }
  const auto first_block = [&](int sequence) {
    return integer_at(offsets, sequence) * factor / rows + sequence;
  };
  int low = 0;
  for (int high = job.sequences; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (first_block(middle) <= number ? low : high) = middle;
  }
  return {low, static_cast<int>(number - first_block(low))};
}

}  // namespace regard::cuda
