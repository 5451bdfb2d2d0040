// The gradients of the bias and the sinks, which are sums over the axes that those broadcast along.
#pragma once

#include "cuda/kernels/gradients.h"

namespace regard::cuda {

/// Takes the block's entry of an axis off its number, or all entries if the gradient sums them.
REGARD_DEVICE Range take_range(int& number, int64_t stride, int size) {
  if (stride == 0) return {0, size - 1};
  const int own = take_digit(number, size);
  return {own, own};
}

/// A block owns 64 rows and one step's columns of the gradient, and makes all their terms anew.
template <DType Type, int Width>
class BackwardBias {
  using Block = QueryBlock<Type, Width, true>;
  using Tiles = BackwardTiles<Width>;
  static constexpr int step = Block::step;
  static constexpr int pitch = step + 8;  // Floats. It spreads a fragment's rows over the banks.
  struct alignas(8) Pair {
    float values[2];
  };

 public:
  static constexpr int shared_bytes = Tiles::bytes;

  REGARD_DEVICE static void run(const Job& job) {
    const Array& gradient = job.d_bias;
    int number = block_index();
    const Range steps = take_range(number, gradient.column_stride, steps_to(job.key_len, step));
    const Range blocks =
        take_range(number, gradient.row_stride, steps_to(job.query_len, block_rows));
    const Range heads = take_range(number, gradient.head_stride, job.heads);
    const Range sequences = take_range(number, gradient.sequence_stride, job.sequences);
    typename Block::Gradients sums{};
    for (int sequence = sequences.first; sequence <= sequences.last; ++sequence) {
      for (int head = heads.first; head <= heads.last; ++head) {
        for (int rows = blocks.first; rows <= blocks.last; ++rows) {
          const Block block{job, {job, sequence}, head, rows * block_rows};
          for (int index = steps.first; index <= steps.last; ++index) add(block, index, sums);
        }
      }
    }
    REGARD_UNROLLED
    for (int i = 0; i < step / 4; ++i) {
      const Sums& own = sums[0][i / 2];
      store_shared(4 * (Block::own_row(i % 2) * pitch + i / 2 * 8 + lane_column()),
                   Pair{{own[i % 2 * 2], own[i % 2 * 2 + 1]}});
    }
    barrier();
    store(job,
          gradient.at(sequences.first, heads.first, blocks.first * block_rows, steps.first * step),
          job.query_len - blocks.first * block_rows, job.key_len - steps.first * step);
  }

 private:
  REGARD_DEVICE static void add(const Block& block, int index, typename Block::Gradients& sums) {
    const Seen seen = block.seen(index);
    if (seen == Seen::none) return;
    block.load_queries();
    block.load_keys(index, 0);
    const auto terms_of = [&](int half) {
      return *block.sequence.template query_row<RowTerms>(block.job.terms, block.head,
                                                          block.own_query(half));
    };
    const RowTerms terms[] = {terms_of(0), terms_of(1)};
    wait_for_copies();
    barrier();
    using Rows = WarpRows<block_rows, Width, 1, false>;
    typename Block::Gradients d;
    block.score_gradients(Rows(Tiles::staying(0)), Rows(Tiles::staying(1)), terms,
                          {index, seen == Seen::some}, 0, false, d);
    each_sum<step / 8>([&](int n, int element) {
      if (Block::own_row(element / 2) < block.count()) sums[0][n][element] += d[0][n][element];
    });
    barrier();
  }

  /// The gradient has `rows` and `columns` from `corner` on, unless it sums them.
  REGARD_DEVICE static void store(const Job& job, std::byte* corner, int rows, int columns) {
    const int64_t row_stride = job.d_bias.row_stride;
    const int64_t column_stride = job.d_bias.column_stride;
    rows = extent(row_stride, least(rows, block_rows));
    columns = extent(column_stride, least(columns, step));
    for (int row = warp_index(); row < rows; row += block_warps) {
      for (int column = lane_index(); column < columns; column += 32) {
        float sum = 0;
        for (int i = 0; i < (row_stride == 0 ? block_rows : 1); ++i) {
          for (int j = 0; j < (column_stride == 0 ? step : 1); ++j)
            sum += load_shared<float>(4 * ((row + i) * pitch + column + j));
        }
        *reinterpret_cast<float*>(corner + row * row_stride + column * column_stride) = sum;
      }
    }
  }
};

/// A block owns one sink.
struct BackwardSinks {
  static constexpr int shared_bytes = 4 * block_threads;

  REGARD_DEVICE static void run(const Job& job) {
    int number = block_index();
    const Range heads = take_range(number, job.d_sinks.head_stride, job.heads);
    const Range sequences = take_range(number, job.d_sinks.sequence_stride, job.sequences);
    float sum = 0;
    for (int index = sequences.first; index <= sequences.last; ++index) {
      const Sequence sequence(job, index);
      for (int head = heads.first; head <= heads.last; ++head) {
        const float sink = real_at(job.sinks, index, head);
        for (int64_t query = thread_index(); query < sequence.query_len; query += block_threads) {
          const RowTerms row = *sequence.query_row<RowTerms>(job.terms, head, query);
          sum -= power_of_two(fmaf(sink - row.max, log2_e, row.shift)) * row.delta;
        }
      }
    }
    store_shared(4 * thread_index(), sum);
    barrier();
    if (thread_index() > 0) return;
    for (int thread = 1; thread < block_threads; ++thread) sum += load_shared<float>(4 * thread);
    *job.d_sinks.at<float>(sequences.first, heads.first) = sum;
  }
};

}  // namespace regard::cuda
