// The gradients of the biases and the sinks, which are sums over the axes that those broadcast
// along.
#pragma once

#include "cuda/kernels/gradients.h"

namespace regard::cuda {

/// Takes the block's entry of an axis off its number, or all entries if the gradient sums them.
REGARD_DEVICE Range take_range(int& number, int64_t stride, int size) {
  if (stride == 0) return {0, size - 1};
  const int own = take_digit(number, size);
  return {own, own};
}

/// The gradients of a step's scores, made anew, and their way through shared memory.
template <DType Type, int Width>
struct ScoreGradients {
  using Block = QueryBlock<Type, Width, true>;
  using Tiles = BackwardTiles<Width>;
  static constexpr int step = Block::step;

  /// Returns whether the block sees any of the keys.
  REGARD_DEVICE bool add(const Block& block, int index) {
    const Seen seen = block.seen(index);
    if (seen == Seen::none) return false;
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
      if (Block::own_row(element / 2) < block.count()) sums_[0][n][element] += d[0][n][element];
    });
    barrier();
    return true;
  }

  /// Lets all threads read the sums.
  REGARD_DEVICE void share() const {
    REGARD_UNROLLED
    for (int i = 0; i < step / 4; ++i) {
      const Sums& own = sums_[0][i / 2];
      store_shared(4 * (Block::own_row(i % 2) * pitch + i / 2 * 8 + lane_column()),
                   Pair{{own[i % 2 * 2], own[i % 2 * 2 + 1]}});
    }
    barrier();
  }
  REGARD_DEVICE static float shared(int row, int column) {
    return load_shared<float>(4 * (row * pitch + column));
  }

 private:
  static constexpr int pitch = step + 8;  // Floats. It spreads a fragment's rows over the banks.
  struct alignas(8) Pair {
    float values[2];
  };

  typename Block::Gradients sums_{};
};

/// For thread 0, the sum of all threads' values, in their order.
REGARD_DEVICE float block_sum(float value, Shared at = 0) {
  store_shared(at + 4 * thread_index(), value);
  barrier();
  for (int thread = 1; thread_index() == 0 && thread < block_threads; ++thread)
    value += load_shared<float>(at + 4 * thread);
  return value;
}

/// A block owns 64 rows and one step's columns of the gradient.
template <DType Type, int Width>
class BackwardBias {
  using Scores = ScoreGradients<Type, Width>;
  static constexpr int step = Scores::step;

 public:
  static constexpr int shared_bytes = Scores::Tiles::bytes;

  REGARD_DEVICE static void run(const Job& job) {
    const Array& gradient = job.d_bias;
    int number = block_index();
    const Range steps = take_range(number, gradient.column_stride, steps_to(job.key_len, step));
    const Range blocks =
        take_range(number, gradient.row_stride, steps_to(job.query_len, block_rows));
    const Range heads = take_range(number, gradient.head_stride, job.heads);
    const Range sequences = take_range(number, gradient.sequence_stride, job.sequences);
    Scores sums;
    for (int sequence = sequences.first; sequence <= sequences.last; ++sequence) {
      for (int head = heads.first; head <= heads.last; ++head) {
        for (int rows = blocks.first; rows <= blocks.last; ++rows) {
          const typename Scores::Block block{job, {job, sequence}, head, rows * block_rows};
          for (int index = steps.first; index <= steps.last; ++index) sums.add(block, index);
        }
      }
    }
    sums.share();
    store(job,
          gradient.at(sequences.first, heads.first, blocks.first * block_rows, steps.first * step),
          job.query_len - blocks.first * block_rows, job.key_len - steps.first * step);
  }

 private:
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
            sum += Scores::shared(row + i, column + j);
        }
        *reinterpret_cast<float*>(corner + row * row_stride + column * column_stride) = sum;
      }
    }
  }
};

/// A block owns the part of the table's gradient that 64 queries make. A thread sums a diagonal.
template <DType Type, int Width>
struct BackwardRelative {
  using Scores = ScoreGradients<Type, Width>;
  static constexpr int step = Scores::step;
  static constexpr int shared_bytes = Scores::Tiles::bytes;

  REGARD_DEVICE static void run(const Job& job) {
    int number = block_index();
    const int head = take_digit(number, job.heads);
    auto* const part = job.relative_parts.at<float>(number, head);
    for (int entry = thread_index(); entry <= 2 * job.radius; entry += block_threads)
      part[entry] = 0;
    const Placed placed = place_block(job, job.q_offsets, job.query_len, 1, block_rows, number);
    const Sequence sequence(job, placed.sequence);
    if (int64_t{placed.block} * block_rows >= sequence.query_len) return;
    const typename Scores::Block block{job, sequence, head, placed.block * block_rows};
    const Visibility visibility{job, sequence};
    const int end = steps_to(visibility.end(block.first_query + block.count() - 1), step);
    float before = 0;  // Many diagonals have the table's ends.
    float after = 0;
    for (int index = visibility.begin(block.first_query) / step; index < end; ++index) {
      Scores scores;
      if (!scores.add(block, index)) continue;
      scores.share();
      const int diagonal = thread_index() + 1 - block_rows;
      float sum = 0;
      for (int row = 0; row < block_rows; ++row) {
        const int column = least(most(diagonal + row, 0), step - 1);
        const float term = Scores::shared(row, column);
        if (column == diagonal + row) sum += term;
      }
      const int entry = relative_entry(job, sequence, index * step - block.first_query + diagonal);
      if (entry == 0) {
        before += sum;
      } else if (entry == 2 * job.radius) {
        after += sum;
      } else {
        part[entry] += sum;
      }
      barrier();
    }
    before = block_sum(before);
    after = block_sum(after, 4 * block_threads);
    if (thread_index() > 0) return;
    part[2 * job.radius] = after;
    part[0] = before;
  }
};

/// A block owns one row of the table's gradient, and adds its parts up.
struct SumRelative {
  static constexpr int shared_bytes = 0;

  REGARD_DEVICE static void run(const Job& job) {
    const Array& gradient = job.d_relative_bias;
    int number = block_index();
    const Range heads = take_range(number, gradient.head_stride, job.heads);
    const Range sequences = take_range(number, gradient.sequence_stride, job.sequences);
    const auto first_block = [&](int sequence) {
      return job.q_offsets ? integer_at(job.q_offsets, sequence) / block_rows + sequence
                           : int64_t{sequence} * steps_to(job.query_len, block_rows);
    };
    for (int entry = thread_index(); entry <= 2 * job.radius; entry += block_threads) {
      double sum = 0;
      for (int64_t block = first_block(sequences.first); block < first_block(sequences.last + 1);
           ++block) {
        for (int head = heads.first; head <= heads.last; ++head)
          sum += job.relative_parts.at<float>(block, head)[entry];
      }
      *gradient.at<float>(sequences.first, heads.first, 0, entry) = static_cast<float>(sum);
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
    sum = block_sum(sum);
    if (thread_index() == 0) *job.d_sinks.at<float>(sequences.first, heads.first) = sum;
  }
};

}  // namespace regard::cuda
