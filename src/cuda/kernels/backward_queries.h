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
    // With few keys the rounding of O would show, as where a lone key's gradient must be 0. So a
    // first sweep takes delta from the weights too.
    const Visibility visibility{job, sequence};
    const int last_query = block.first_query + block.count() - 1;
    const bool sweeps_twice =
        visibility.end(last_query) - visibility.begin(block.first_query) <= tile_keys;
    store_output_terms(block, d_out, WarpRows<block_rows, Width, 1, false>(out));
    barrier();

    Sums d_q[1][Width / 8]{};
    float swept[2]{};
    int buffer = 0;
    REGARD_ROLLED
    for (int sweep = sweeps_twice ? 0 : 1; sweep < 2; ++sweep) {
      if (sweep == 1) store_terms(block, sweeps_twice, swept, terms);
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
                  [&](int n, int element) { swept[element / 2] += d[0][n][element]; });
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

  REGARD_DEVICE static RowTerms* stored(const Block& block, int half) {
    return block.sequence.template query_row<RowTerms>(block.job.terms, block.head,
                                                       block.own_query(half));
  }
  REGARD_DEVICE static bool stores(const Block& block, int half) {
    return Block::own_row(half) < block.count() && lane_column() == 0;
  }

  /// dO·O. A row that saw no key has none, whatever its dO.
  template <class Out>
  REGARD_DEVICE static void store_output_terms(const Block& block, const Rows& d_out,
                                               const Out& out) {
    float sums[2]{};
    float sizes[2]{};
    REGARD_UNROLLED
    for (int k = 0; k < Width / 16; ++k) {
      const Fragment left = d_out(0, k);
      const Fragment right = out(0, k);
      REGARD_UNROLLED
      for (int i = 0; i < 8; ++i) {
        const float value = unpack<Type>(right.words[i / 2] >> i % 2 * 16);
        const float product =
            value == 0 ? 0 : unpack<Type>(left.words[i / 2] >> i % 2 * 16) * value;
        sums[i / 2 % 2] += product;
        sizes[i / 2 % 2] += fabsf(product);
      }
    }
    constexpr float ulp = Type == DType::bfloat16 ? 0x1p-7F : 0x1p-10F;
    REGARD_UNROLLED
    for (int half = 0; half < 2; ++half) {
      const RowTerms own{0, 0, row_sum(sums[half]), ulp * row_sum(sizes[half])};
      if (stores(block, half)) *stored(block, half) = own;
    }
  }

  /// Where the sweep's delta is further from dO·O than rounding explains, the row has keys that
  /// are not in this call, as in a ring.
  REGARD_DEVICE static void store_terms(const Block& block, bool has_swept, const float (&swept)[2],
                                        RowTerms (&terms)[2]) {
    const Job& job = block.job;
    REGARD_UNROLLED
    for (int half = 0; half < 2; ++half) {
      const RowTerms output =
          Block::own_row(half) < block.count() ? *stored(block, half) : RowTerms{};
      const float exact = row_sum(swept[half]);
      terms[half].delta =
          has_swept && fabsf(exact - output.delta) <= output.rounding ? exact : output.delta;
      if (job.d_lse)
        terms[half].delta -=
            *block.sequence.template query_row<float>(job.d_lse, block.head, block.own_query(half));
      if (stores(block, half)) *stored(block, half) = terms[half];
    }
  }
};

}  // namespace regard::cuda
