// A warp's two products, on the tensor cores.
#pragma once

#include "cuda/kernels/tiles.h"

namespace regard::cuda {

/// A warp's `M` times 16 rows of a tile, as left operands. If `Held`, they are read just once.
template <int Rows, int Width, int M, bool Held>
class WarpRows {
 public:
  REGARD_DEVICE explicit WarpRows(Tile<Rows, Width> tile)
      : tile_(tile), thread_(here(thread_index()) & (block_threads - 1)) {
    if constexpr (Held) {
      REGARD_UNROLLED
      for (int i = 0; i < M * Width / 16; ++i) held_[i] = read(i % M, i / M);
    }
  }

  /// Channels 16k to 16k + 15.
  REGARD_DEVICE Fragment operator()(int m, int k) const {
    if constexpr (Held) {
      return held_[k * M + m];
    } else {
      return read(m, k);
    }
  }

 private:
  REGARD_DEVICE Fragment read(int m, int k) const {
    const int row = thread_ / 32 * 16 * M + thread_ % 16;
    return load_matrices<false>(tile_.at(row, thread_ / 16 % 2, 16 * m, 2 * k));
  }

  Tile<Rows, Width> tile_;
  int thread_;
  Fragment held_[Held ? M * Width / 16 : 1];
};

/// sums = left · rightᵀ, as for scores.
template <DType Type, int M, int Rows, int Width, class Left>
REGARD_DEVICE void multiply_rows(const Left& left, Tile<Rows, Width> right,
                                 Sums (&sums)[M][Rows / 8]) {
  REGARD_UNROLLED
  for (int m = 0; m < M; ++m)
    each_sum<Rows / 8>([&](int n, int element) { sums[m][n][element] = 0; });
  const int lane = here(thread_index()) & 31;
  const int row = lane % 8 + lane / 16 * 8;
  REGARD_UNROLLED
  for (int k = 0; k < Width / 16; ++k) {
    Fragment a[M];
    REGARD_UNROLLED
    for (int m = 0; m < M; ++m) a[m] = left(m, k);
    REGARD_UNROLLED
    for (int n = 0; n < Rows / 8; n += 2) {
      const Fragment b = load_matrices<false>(right.at(row, lane / 8 % 2, 8 * n, 2 * k));
      REGARD_UNROLLED
      for (int m = 0; m < M; ++m) {
        multiply_add<Type>(sums[m][n], a[m], b.words[0], b.words[1]);
        multiply_add<Type>(sums[m][n + 1], a[m], b.words[2], b.words[3]);
      }
    }
  }
}

/// Two neighbouring fragments of sums have the layout of one left operand, so weights stay in
/// registers.
template <DType Type, int N>
REGARD_DEVICE void round_weights(const Sums (&weights)[N], Fragment (&to)[N / 2]) {
  each_sum<N / 2>([&](int k, int word) {
    const Sums& own = weights[2 * k + word / 2];
    to[k].words[word] = pack<Type>(own[word % 2 * 2], own[word % 2 * 2 + 1]);
  });
}

/// sums += weights · right, for the channels from 8 · `first_chunk` on, a multiple of 64.
template <DType Type, int M, int Rows, int Width, int Chunks>
REGARD_DEVICE void add_weighted_rows(const Fragment (&weights)[M][Rows / 16],
                                     Tile<Rows, Width> right, Sums (&sums)[M][Chunks],
                                     int first_chunk = 0) {
  right.base += 16 * first_chunk;
  const int lane = here(thread_index()) & 31;
  REGARD_UNROLLED
  for (int k = 0; k < Rows / 16; ++k) {
    REGARD_UNROLLED
    for (int n = 0; n < Chunks; n += 2) {
      const Fragment b = load_matrices<true>(right.at(lane % 16, lane / 16, 16 * k, n));
      REGARD_UNROLLED
      for (int m = 0; m < M; ++m) {
        multiply_add<Type>(sums[m][n], weights[m][k], b.words[0], b.words[1]);
        multiply_add<Type>(sums[m][n + 1], weights[m][k], b.words[2], b.words[3]);
      }
    }
  }
}

}  // namespace regard::cuda
