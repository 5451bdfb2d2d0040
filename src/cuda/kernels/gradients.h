// What the kernels of the backward pass share. Each sum has one owner, who adds its terms in a
// fixed order. That takes two more products than atomic additions would, and gives the same bits on
// every run.
#pragma once

#include "cuda/kernels/products.h"
#include "cuda/kernels/scores.h"

namespace regard::cuda {

/// Two tiles stay, and two of each step pass by in two buffers.
template <int Width, int Step = step_rows(Width)>
struct BackwardTiles {
  static constexpr int step = Step;
  using Staying = Tile<block_rows, Width>;
  using Passing = Tile<step, Width>;
  static constexpr int bytes = 2 * Staying::bytes + 4 * Passing::bytes;

  REGARD_DEVICE static Staying staying(int which) {
    return {static_cast<Shared>(which * Staying::bytes)};
  }
  REGARD_DEVICE static Passing passing(int buffer, int which) {
    return {static_cast<Shared>(2 * Staying::bytes + (2 * buffer + which) * Passing::bytes)};
  }
};

/// Calls `load(step, buffer)` one step before `use(step, buffer)`.
template <class Classify, class Load, class Use>
REGARD_DEVICE void pipeline(Walk walk, int& buffer, const Classify& classify, const Load& load,
                            const Use& use) {
  Step step{-1, false};
  do {
    const Step next = walk.next(classify);
    if (step) {
      wait_for_copies();
      barrier();
    }
    if (next) load(next, buffer ^ 1);
    if (step) use(step, buffer);
    if (next) buffer ^= 1;
    step = next;
  } while (step);
}

/// Turns q·k into the weights that dropout keeps, and dO·v into the gradient of the scores: of
/// those before the softcap if `through_cap`. `terms(n, element)` gives a row's RowTerms.
template <bool General, int N, class Place, class Terms>
REGARD_DEVICE void differentiate(const Job& job, const Sequence& sequence, const Place& place,
                                 const Terms& terms, bool partial, bool through_cap,
                                 Sums (&scores)[N], Sums (&d)[N]) {
  const bool drops = General && job.drops;
  if (drops) {
    each_sum<N>(
        [&](int n, int element) { d[n][element] *= place.kept(n, element) ? job.drop_factor : 0; });
  }
  each_sum<N>([&](int n, int element) { d[n][element] -= terms(n, element).delta; });
  adjust_scores<General>(job, sequence, place, scores, [&](int n, int element, float slope) {
    if (through_cap) d[n][element] *= slope;
  });
  each_sum<N>([&](int n, int element) {
    const RowTerms row = terms(n, element);
    scores[n][element] = power_of_two(fmaf(scores[n][element] - row.max, log2_e, row.shift));
    d[n][element] *= scores[n][element];
  });
  if (partial) {
    each_sum<N>([&](int n, int element) {
      if (!place.visible(n, element)) scores[n][element] = d[n][element] = 0;
    });
  }
  if (drops) {
    each_sum<N>([&](int n, int element) {
      if (!place.kept(n, element)) scores[n][element] = 0;
    });
  }
}

/// Up to 64 queries of one head, with their Q and dO in the tiles that stay.
template <DType Type, int Width, bool General>
struct QueryBlock {
  using Tiles = BackwardTiles<Width>;
  static constexpr int step = Tiles::step;
  using Gradients = Sums[1][step / 8];

  const Job& job;
  Sequence sequence;
  int head;
  int first_query;

  REGARD_DEVICE bool aligned() const { return !General || job.aligned; }
  REGARD_DEVICE int count() const { return least(sequence.query_len - first_query, block_rows); }
  REGARD_DEVICE static int own_row(int half) { return warp_index() * 16 + 8 * half + lane_row(); }
  /// Padding counts as the last query.
  REGARD_DEVICE int own_query(int half) const {
    return first_query + least(here(own_row(half)), count() - 1);
  }

  REGARD_DEVICE Seen seen(int index) const {
    return Visibility{job, sequence}.seen({head, head}, {first_query, first_query + count() - 1},
                                          index * step, step);
  }

  REGARD_DEVICE void load_rows(typename Tiles::Staying tile, const Array& array, int width) const {
    sequence.load_queries(tile, array, head, first_query, width, aligned());
  }
  REGARD_DEVICE void load_queries() const {
    load_rows(Tiles::staying(0), job.q, job.head_dim);
    load_rows(Tiles::staying(1), job.d_out, job.value_dim);
  }
  REGARD_DEVICE void load_keys(int index, int buffer) const {
    const int kv_head = head / job.group;
    const auto load = [&](int which, const Array& array, int width) {
      sequence.load_keys(job, Tiles::passing(buffer, which), array, kv_head, index * step, width,
                         aligned());
    };
    load(0, job.k, job.head_dim);
    load(1, job.v, job.value_dim);
  }

  template <class Rows>
  REGARD_DEVICE void score_gradients(const Rows& q, const Rows& d_out, const RowTerms (&terms)[2],
                                     Step keys, int buffer, bool through_cap, Gradients& d) const {
    Gradients scores;
    multiply_rows<Type>(q, Tiles::passing(buffer, 0), scores);
    multiply_rows<Type>(d_out, Tiles::passing(buffer, 1), d);
    QueryRows place{
        {head, head}, {own_query(0), own_query(1)}, keys.index * step, sequence.key_len - 1};
    if (keys.partial) place.find_visible({job, sequence});
    if (General && job.drops) place.find_kept<step>(job, sequence.index);
    differentiate<General>(
        job, sequence, place, [&](int /*n*/, int element) { return terms[element / 2]; },
        keys.partial, through_cap, scores[0], d[0]);
  }
};

}  // namespace regard::cuda
