// dK and dV. A block keeps one tile of keys, and the queries of all their heads pass by. The scores
// are made transposed, so that both gradients take them from registers.
#pragma once

#include "cuda/kernels/gradients.h"

namespace regard::cuda {

/// Of one query, for the half of a tile that two warps have.
struct alignas(8) KeyBits {
  uint32_t visible;
  uint32_t kept;
};

/// A place whose rows are keys, and whose columns are queries.
struct KeyRows {
  int own_head;
  int first_query;
  int last_query;
  int first_key;
  int last_key;
  Shared bits;  // [query][half]

  REGARD_DEVICE static int column(int n, int element) {
    return 8 * n + lane_column() + element % 2;
  }
  REGARD_DEVICE static int row(int element) {
    return warp_index() * 16 + element / 2 * 8 + lane_row();
  }

  REGARD_DEVICE int head(int /*element*/) const { return own_head; }
  REGARD_DEVICE int query(int n, int element) const {
    return least(first_query + column(n, element), last_query);
  }
  REGARD_DEVICE int key(int /*n*/, int element) const {
    return least(first_key + row(element), last_key);
  }
  REGARD_DEVICE bool visible(int n, int element) const {
    return (bits_of(n, element).visible >> (row(element) & 31) & 1) != 0;
  }
  REGARD_DEVICE bool kept(int n, int element) const {
    return (bits_of(n, element).kept >> (row(element) & 31) & 1) != 0;
  }

 private:
  REGARD_DEVICE KeyBits bits_of(int n, int element) const {
    return load_shared<KeyBits>(bits + (2 * column(n, element) + warp_index() / 2) * 8);
  }
};

template <DType Type, int Width, bool General>
class BackwardKeys {
  // With 128 channels, the options leave registers only for 16 queries.
  using Tiles = BackwardTiles<Width, General && Width == 128 ? 16 : step_rows(Width)>;
  using Rows = WarpRows<block_rows, Width, 1, Width == 64 && !General>;
  static constexpr int step = Tiles::step;
  static constexpr int channels = key_gradient_width(Width);
  using Gradient = Sums[1][channels / 8];

 public:
  static constexpr int shared_bytes = Tiles::bytes + 2 * 2 * 16 * step;

  REGARD_DEVICE static void run(const Job& job) {
    const auto blocks =
        static_cast<int>(blocks_over(job, bool{job.k_offsets}, job.key_len, tile_keys));
    int number = block_index();
    const int first_channel = take_digit(number, Width / channels) * channels;
    const Placed placed =
        place_block(job, job.k_offsets, job.key_len, 1, tile_keys, take_digit(number, blocks));
    const Sequence sequence(job, placed.sequence);
    if (int64_t{placed.block} * tile_keys >= sequence.key_len) return;
    BackwardKeys{job, sequence, number, placed.block * tile_keys, first_channel}.sum();
  }

 private:
  REGARD_DEVICE BackwardKeys(const Job& job, const Sequence& sequence, int kv_head, int first_key,
                             int first_channel)
      : job_(job),
        sequence_(sequence),
        kv_head_(kv_head),
        first_key_(first_key),
        first_channel_(first_channel) {}

  REGARD_DEVICE void sum() const {
    const auto load_keys = [&](int which, const Array& array, int width) {
      sequence_.load_keys(job_, Tiles::staying(which), array, kv_head_, first_key_, width,
                          aligned());
    };
    load_keys(0, job_.k, job_.head_dim);
    load_keys(1, job_.v, job_.value_dim);
    wait_for_copies();
    barrier();
    const Rows k(Tiles::staying(0));
    const Rows v(Tiles::staying(1));

    Gradient d_k{};
    Gradient d_v{};
    int buffer = 0;
    REGARD_ROLLED
    for (int head = kv_head_ * job_.group; head < (kv_head_ + 1) * job_.group; ++head) {
      pipeline(
          queries_in_reach(), buffer, [&](int index) { return seen(head, index); },
          [&](Step queries, int to) { load(head, queries, to); },
          [&](Step queries, int from) {
            Sums weights[1][step / 8];
            Sums d[1][step / 8];
            multiply_rows<Type>(k, Tiles::passing(from, 0), weights);
            multiply_rows<Type>(v, Tiles::passing(from, 1), d);
            const KeyRows place{head,       queries.index * step,  sequence_.query_len - 1,
                                first_key_, sequence_.key_len - 1, bits(from)};
            const auto terms_of = [&](int n, int element) {
              return load_shared<RowTerms>(terms(from) + 16 * KeyRows::column(n, element));
            };
            differentiate<General>(job_, sequence_, place, terms_of, queries.partial, true,
                                   weights[0], d[0]);
            Fragment rounded[2][1][step / 16];
            round_weights<Type>(weights[0], rounded[0][0]);
            round_weights<Type>(d[0], rounded[1][0]);
            add_weighted_rows<Type>(rounded[0], Tiles::passing(from, 1), d_v, first_channel_ / 8);
            add_weighted_rows<Type>(rounded[1], Tiles::passing(from, 0), d_k, first_channel_ / 8);
          });
    }
    barrier();
    const Tile<tile_keys, channels> results[] = {{Tiles::staying(0).base},
                                                 {Tiles::staying(1).base}};
    results[0].template put<Type>(warp_index() * 16, d_k[0], job_.scale, job_.scale);
    results[1].template put<Type>(warp_index() * 16, d_v[0], job_.drop_factor, job_.drop_factor);
    barrier();
    store(results[0], job_.d_k, job_.head_dim);
    store(results[1], job_.d_v, job_.value_dim);
  }

  REGARD_DEVICE Walk queries_in_reach() const {
    const int64_t diagonal = int64_t{first_key_} - sequence_.query_offset;
    const auto clamped = [&](int64_t query) {
      return static_cast<int>(least<int64_t>(most<int64_t>(query, 0), sequence_.query_len));
    };
    const int end =
        first_key_ < sequence_.key_limit ? clamped(diagonal + tile_keys + job_.left) : 0;
    return {clamped(diagonal - job_.right) / step, steps_to(end, step)};
  }

  REGARD_DEVICE Seen seen(int head, int index) const {
    const int count = least(sequence_.query_len - index * step, step);
    const Seen own = Visibility{job_, sequence_}.seen(
        {head, head}, {index * step, index * step + count - 1}, first_key_, tile_keys);
    return count < step ? least(own, Seen::some) : own;
  }

  REGARD_DEVICE void load(int head, Step queries, int buffer) const {
    const int first = queries.index * step;
    const auto keys_of = [&](int row) {
      return first + row < sequence_.query_len
                 ? Visibility{job_, sequence_}.keys(head, first + row, first_key_ / tile_keys)
                 : 0;
    };
    // A row that sees none of these keys stays out, since 0 · NaN would carry it in.
    const uint32_t wanted = queries.partial ? ballot(keys_of(here(lane_index())) != 0) : ~0U;
    const auto load_rows = [&](int which, const Array& array, int width) {
      sequence_.load_queries(Tiles::passing(buffer, which), array, head, first, width, aligned(),
                             wanted);
    };
    load_rows(0, job_.q, job_.head_dim);
    load_rows(1, job_.d_out, job_.value_dim);
    const int thread = here(thread_index());
    if (thread < step) {
      const std::byte* row = sequence_.query_row(job_.terms, head, first + thread);
      copy_async(terms(buffer) + 16 * thread, row, row != nullptr);
    }
    const bool drops = General && job_.drops;
    if (thread >= 2 * step || !(queries.partial || drops)) return;
    KeyBits own{static_cast<uint32_t>(keys_of(thread / 2) >> thread % 2 * 32), 0};
    REGARD_ROLLED
    for (int eighth = 0; drops && eighth < 4; ++eighth) {
      own.kept |= kept_keys(job_, sequence_.index, head, first + thread / 2,
                            first_key_ / 8 + thread % 2 * 4 + eighth)
                  << 8 * eighth;
    }
    store_shared(bits(buffer) + 8 * thread, own);
  }

  REGARD_DEVICE void store(Tile<tile_keys, channels> tile, const Array& array, int width) const {
    if (!array) return;
    tile.store(
        [&](int row) {
          const int key = first_key_ + row;
          return key < sequence_.key_len
                     ? array.at(sequence_.index, kv_head_, sequence_.first_key + key) +
                           2 * first_channel_
                     : nullptr;
        },
        width - first_channel_, aligned());
  }

  REGARD_DEVICE bool aligned() const { return !General || job_.aligned; }
  REGARD_DEVICE static Shared terms(int buffer) { return Tiles::bytes + buffer * 32 * step; }
  REGARD_DEVICE static Shared bits(int buffer) { return terms(buffer) + 16 * step; }

  const Job& job_;
  Sequence sequence_;
  int kv_head_;
  int first_key_;
  int first_channel_;
};

}  // namespace regard::cuda
