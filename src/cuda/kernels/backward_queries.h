// dQ, and the RowTerms that the other kernels of the backward pass read.
#pragma once

#include "cuda/kernels/gradients.h"

namespace regard::cuda {

template <DType Type, int Width, bool General>
class BackwardQueries {
  using Block = QueryBlock<Type, Width, General>;
  using Tiles = BackwardTiles<Width>;
  using Rows = WarpRows<block_rows, Width, 1, Width == 64 || (Width == 128 && !General)>;

 public:
  static constexpr int shared_bytes = Tiles::bytes;

  REGARD_DEVICE static void run(const Job& job) {
    const auto blocks =
        static_cast<int>(blocks_over(job, bool{job.q_offsets}, job.query_len, block_rows));
    int number = block_index();
    const Placed placed = place_block(job, job.q_offsets, job.query_len, 1, block_rows,
                                      blocks - 1 - take_digit(number, blocks));
    const Sequence sequence(job, placed.sequence);
    if (int64_t{placed.block} * block_rows >= sequence.query_len) return;
    const Block block{job, sequence, number, placed.block * block_rows};

    const typename Tiles::Staying out{Tiles::passing(0, 0).base};
    block.load_queries();
    block.load_rows(out, job.out, job.value_dim);
    wait_for_copies();
    barrier();
    const Rows q(Tiles::staying(0));
    const Rows d_out(Tiles::staying(1));
    RowTerms terms[] = {terms_of(block, 0), terms_of(block, 1)};
    float deltas[2]{};
    // With few keys the rounding of O would show, as where a lone key's gradient must be 0. So a
    // first sweep takes delta from the weights.
    const Visibility visibility{job, sequence};
    const int last_query = block.first_query + block.count() - 1;
    const bool sweeps_twice =
        visibility.end(last_query) - visibility.begin(block.first_query) <= tile_keys;
    if (!sweeps_twice) add_products(d_out, WarpRows<block_rows, Width, 1, false>(out), deltas);
    barrier();

    Sums d_q[1][Width / 8]{};
    int buffer = 0;
    REGARD_ROLLED
    for (int sweep = sweeps_twice ? 0 : 1; sweep < 2; ++sweep) {
      if (sweep == 1) store_terms(block, deltas, terms);
      if (sweep == 1 && !job.d_q) return;
      const Walk walk(visibility.begin(block.first_query) / Block::step,
                      steps_to(visibility.end(last_query), Block::step));
      pipeline(
          walk, buffer, [&](int index) { return block.seen(index); },
          [&](Step step, int to) { block.load_keys(step.index, to); },
          [&](Step step, int from) {
            typename Block::Gradients d;
            block.score_gradients(q, d_out, terms, step, from, sweep == 1, d);
            if (sweep == 0)
              return each_sum<Block::step / 8>(
                  [&](int n, int element) { deltas[element / 2] += d[0][n][element]; });
            Fragment rounded[1][Block::step / 16];
            round_weights<Type>(d[0], rounded[0]);
            // A visible key that is not finite has reached the gradients through its score.
            const auto k = Tiles::passing(from, 0);
            if (step.partial && k.template has_non_finite<Type>())
              k.template clear_non_finite<Type>();
            add_weighted_rows<Type>(rounded, k, d_q);
          });
    }
    barrier();
    Tiles::staying(0).template put<Type>(warp_index() * 16, d_q[0], job.scale, job.scale);
    barrier();
    Tiles::staying(0).store(
        [&](int row) { return sequence.query_row(job.d_q, block.head, block.first_query + row); },
        job.head_dim, block.aligned());
  }

 private:
  REGARD_DEVICE static RowTerms terms_of(const Block& block, int half) {
    const auto state = [&](int column) {
      return *block.job.state.template at<float>(block.sequence.index, block.head,
                                                 block.sequence.first_query + block.own_query(half),
                                                 column);
    };
    const float sum = state(1);
    return {sum == 0 ? 0 : state(0), sum == 0 ? -infinite : -log2f(sum), 0, 0};
  }

  /// This thread's part of dO·O. A row that saw no key has none, whatever its dO.
  template <class Out>
  REGARD_DEVICE static void add_products(const Rows& d_out, const Out& out, float (&deltas)[2]) {
    REGARD_UNROLLED
    for (int k = 0; k < Width / 16; ++k) {
      const Fragment left = d_out(0, k);
      const Fragment right = out(0, k);
      REGARD_UNROLLED
      for (int i = 0; i < 8; ++i) {
        const float value = unpack<Type>(right.words[i / 2] >> i % 2 * 16);
        float& delta = deltas[i / 2 % 2];
        if (value != 0) delta = fmaf(unpack<Type>(left.words[i / 2] >> i % 2 * 16), value, delta);
      }
    }
  }

  REGARD_DEVICE static void store_terms(const Block& block, const float (&deltas)[2],
                                        RowTerms (&terms)[2]) {
    const Job& job = block.job;
    REGARD_UNROLLED
    for (int half = 0; half < 2; ++half) {
      const int query = block.own_query(half);
      terms[half].delta = row_sum(deltas[half]);
      if (job.d_lse)
        terms[half].delta -=
            *block.sequence.template query_row<float>(job.d_lse, block.head, query);
      if (Block::own_row(half) < block.count() && lane_column() == 0) {
        *block.sequence.template query_row<RowTerms>(job.terms, block.head, query) = terms[half];
      }
    }
  }
};

}  // namespace regard::cuda
