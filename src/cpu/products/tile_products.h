// Attention's three products on a tile. Each is the register block of register_block.h, and the
// order of each sum is the same whatever block its element falls in.
#pragma once

#include "cpu/products/register_block.h"

namespace regard::cpu {

/// A longer sum over channels is cut into parts, which bounds its rounding error and keeps the part
/// of the queries in use within L1.
constexpr int longest_sum = 128;

/// Prefetches a cache line at each step of a register block. A burst of as many would stall the
/// block.
template <class Isa>
struct LinePrefetcher {
  std::uintptr_t address;
  std::uintptr_t stride;

  REGARD_INLINE void operator()() {
    prefetch_to_l2<Isa>(address);
    address += stride;
  }
};

/// Prefetches up to `count` short rows now, and gives the next piece of a long one for `steps`
/// steps.
template <class Isa>
REGARD_INLINE LinePrefetcher<Isa> prefetch_rows(PrefetchQueue& queue, int count, int steps) {
  for (; queue.prefetched < queue.count; ++queue.prefetched) {
    PrefetchQueue::Row& row = queue.rows[queue.prefetched];
    if (row.bytes > PrefetchQueue::short_row) {
      const int64_t bytes = std::min<int64_t>(row.bytes, steps * cache_line);
      const LinePrefetcher<Isa> piece{reinterpret_cast<std::uintptr_t>(row.data),
                                      static_cast<unsigned>(bytes) / static_cast<unsigned>(steps)};
      row = {row.data + bytes, row.bytes - bytes};
      queue.prefetched += row.bytes == 0 ? 1 : 0;
      return piece;
    }
    if (count-- == 0) break;
    const auto first = reinterpret_cast<std::uintptr_t>(row.data);
    for (int64_t offset = 0; offset < row.bytes; offset += cache_line) {
      prefetch_to_l2<Isa>(first + offset);
    }
    prefetch_to_l2<Isa>(first + row.bytes - 1);
  }
  return {reinterpret_cast<std::uintptr_t>(&queue), 0};
}

template <class Isa>
struct LoadVector {
  REGARD_INLINE Vec<Isa> operator()(const auto* step, int v) const {
    return load<Isa>(step + v * Isa::lanes);
  }
};

/// Calls `visit(sum, row, address)` with each sum's place in C.
template <class Isa, int Rows, int Vectors, class Visit>
REGARD_INLINE void each_sum(Vec<Isa> (&sums)[Rows][Vectors], Real<Isa>* c, std::ptrdiff_t pitch,
                            const Visit& visit) {
  REGARD_UNROLL
  for (int row = 0; row < Rows; ++row, c += pitch) {
    // Otherwise GCC keeps an offset for each vector, some in vector registers: 2% slower.
    asm("" : "+r"(c));
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) visit(sums[row][v], row, c + v * Isa::lanes);
  }
}

/// c[row] = sums[row], plus keep[row] · c[row] unless `keep` is null. Sums join C only here, so
/// rounding errors grow with the number of tiles and not of keys.
template <class Isa, int Rows, int Vectors>
REGARD_INLINE void store_block(Vec<Isa> (&sums)[Rows][Vectors], const Real<Isa>* keep, Real<Isa>* c,
                               std::ptrdiff_t pitch) {
  if (keep != nullptr) {
    each_sum<Isa>(sums, c, pitch,
                  [&](Vec<Isa>& sum, int row, Real<Isa>* address) __attribute__((always_inline)) {
                    sum = Isa::fma(Isa::broadcast(keep[row]), load<Isa>(address), sum);
                  });
  }
  each_sum<Isa>(sums, c, pitch,
                [](Vec<Isa>& sum, int /*row*/, Real<Isa>* address)
                    __attribute__((always_inline)) { store<Isa>(sum, address); });
}

/// Rounds as `store_rows` does, which takes the targets that are not whole vectors of Real.
template <class Isa, int Rows, int Vectors>
REGARD_INLINE void store_block(Vec<Isa> (&sums)[Rows][Vectors], const SumTarget<Real<Isa>> target,
                               int row, int column) {
  const Vec<Isa> factor = Isa::broadcast(target.factor);
  Real<Isa>* const c = target.data + row * target.pitch + column;
  if (target.adds) {
    each_sum<Isa>(
        sums, c, target.pitch,
        [&](Vec<Isa>& sum, int /*row*/, Real<Isa>* address)
            __attribute__((always_inline)) { sum = Isa::fma(sum, factor, load<Isa>(address)); });
  } else {
    each_sum<Isa>(sums, c, target.pitch,
                  [&](Vec<Isa>& sum, int /*row*/, Real<Isa>* /*address*/)
                      __attribute__((always_inline)) {
                        sum = Isa::fma(sum, factor, Isa::broadcast(target.zero));
                      });
  }
  store_block<Isa>(sums, nullptr, c, target.pitch);
}

/// Calls `block<Rows, Vectors>(first row, rows to prefetch)` to cover `rows` rows of C.
template <class Isa, int MostRows = 12, int Accumulators = Isa::accumulators, class Block>
REGARD_INLINE void for_each_register_block(int rows, int vectors, int rows_to_prefetch,
                                           const Block& outer) {
  with_constant<Isa::strip_vectors>(vectors, [&]<int Vectors>() __attribute__((noinline)) {
    constexpr int block_rows = std::min(Accumulators / Vectors, MostRows);
    const Block block = outer;  // A copy that the stores to C cannot alias.
    const int count = rows;
    const auto share =
        static_cast<int>(ceil_div(rows_to_prefetch, std::max(count / block_rows, 1)));
    int row = 0;
    for (; row + block_rows <= count; row += block_rows) {
      block.template operator()<block_rows, Vectors>(row, share);
    }
    with_constant<block_rows - 1>(count - row, [&]<int Rows>() {
      outer.template operator()<Rows, Vectors>(row, row == 0 ? share : 0);
    });
  });
}

/// Calls `panel(first column, vectors, rows to prefetch)` to cover rows of `width` channels. The
/// panels are of even width: a last one of a single vector would be slow.
template <class Isa, class Panel>
REGARD_INLINE void for_each_panel(int width, const PrefetchQueue& prefetch, const Panel& panel) {
  auto left = static_cast<unsigned>(ceil_div(width, Isa::lanes));
  int column = 0;
  for (auto panels = static_cast<unsigned>(ceil_div(left, Isa::strip_vectors)); panels > 0;
       --panels) {
    const unsigned vectors = left / panels;
    panel(column, static_cast<int>(vectors),
          (prefetch.count - prefetch.prefetched) / static_cast<int>(panels));
    column += static_cast<int>(vectors) * Isa::lanes;
    left -= vectors;
  }
}

/// scores = keys·queries, for the lanes from `lane` on.
template <class Isa, class Step>
REGARD_INLINE void multiply_keys_from(int lane, const Packed* queries, const KeyPanel& keys,
                                      const ScoreTile<Real<Isa>>& scores, KeySpan span,
                                      PrefetchQueue& prefetch) {
  using Unit = typename Step::Unit;
  constexpr int most_rows = 8;  // Each takes a register for its offset.
  for (int first = 0; first < keys.width; first += longest_sum) {
    const Unit* a = units_of<Unit>(keys.data) + span.begin * keys.pitch + first;
    const Unit* b = units_of<Unit>(queries) + first * strip_rows<Isa> + lane;
    Real<Isa>* c = scores.data + span.begin * strip_rows<Isa> + lane;
    const std::ptrdiff_t pitch = keys.pitch;
    const int steps = std::min(longest_sum, keys.width - first);
    for_each_register_block<Isa, most_rows>(
        span.size(), scores.vectors - lane / Isa::lanes, (prefetch.count - prefetch.prefetched) / 2,
        [=, &prefetch]<int Rows, int Vectors>(int key, int to_prefetch)
            __attribute__((always_inline)) {
              Vec<Isa> sums[Rows][Vectors];
              sum_in_registers<Isa, Step>({a + key * pitch, pitch, 1}, b, strip_rows<Isa>, steps,
                                          LoadVector<Isa>(), sums,
                                          prefetch_rows<Isa>(prefetch, to_prefetch, steps));
              store_block<Isa>(sums, first == 0 ? nullptr : ones<Real<Isa>>.data(),
                               c + key * strip_rows<Isa>, strip_rows<Isa>);
            });
  }
}

/// Calls `stair(first lane, keys)` to cover a tile. On a diagonal, later keys have fewer vectors.
template <class Isa, class Stair>
REGARD_INLINE void for_each_stair(const ScoreTile<Real<Isa>>& scores, const Stair& stair) {
  for (int key = scores.keys.begin, lane = 0; key < scores.keys.end; lane += Isa::lanes) {
    const int end = std::min(scores.keys.end, scores.diagonal + lane + Isa::lanes - 1);
    if (end <= key) continue;
    stair(lane, KeySpan{key, end});
    key = end;
  }
}

/// scores = keys·queries
template <class Isa, class Step>
void multiply_keys(const Packed* queries, const KeyPanel& keys, const ScoreTile<Real<Isa>>& scores,
                   PrefetchQueue& prefetch) {
  for_each_stair<Isa>(scores, [&](int lane, KeySpan span) __attribute__((always_inline)) {
    multiply_keys_from<Isa, Step>(lane, queries, keys, scores, span, prefetch);
  });
}

template <class Isa>
struct AsSummed {
  REGARD_INLINE Vec<Isa> operator()(Vec<Isa> sum, int /*row*/) const { return sum; }
};

/// out = out · rescale + finish(weights·values, row). `weights.keys` counts units.
template <class Isa, class Step, int Accumulators = Isa::accumulators, class Finish = AsSummed<Isa>>
void multiply_values(const ScoreTile<typename Step::Unit>& weights, const KeyPanel& values,
                     const Real<Isa>* rescale, Real<Isa>* out, PrefetchQueue& prefetch,
                     Finish finish = {}) {
  const KeySpan keys = weights.keys;
  const int diagonal = weights.diagonal;
  using Unit = typename Step::Unit;
  const Unit* a = weights.data + keys.begin * strip_rows<Isa>;
  const std::ptrdiff_t pitch = values.pitch;
  const std::ptrdiff_t out_pitch = packed_pitch(values.width);
  for_each_panel<Isa>(values.width, prefetch, [&](int column, int vectors, int rows_to_prefetch) {
    const Unit* b = units_of<Unit>(values.data) + keys.begin * pitch + column;
    for_each_register_block<Isa, 12, Accumulators>(
        weights.rows, vectors, rows_to_prefetch,
        [=, &prefetch]<int Rows, int Vectors>(int row, int to_prefetch)
            __attribute__((always_inline)) {
              const int seen = (diagonal + row + Rows - 2) / Step::products + 1;
              const int steps = std::max(std::min(seen, keys.end) - keys.begin, 1);
              decltype(Step::start(Vec<Isa>{}, Vec<Isa>{})) products[Rows][Vectors];
              sum_in_registers<Isa, Step>({a + row, 1, strip_rows<Isa>}, b, pitch, steps,
                                          LoadVector<Isa>(), products,
                                          prefetch_rows<Isa>(prefetch, to_prefetch, steps));
              Vec<Isa> sums[Rows][Vectors];
              REGARD_UNROLL
              for (int index = 0; index < Rows * Vectors; ++index) {
                sums[index / Vectors][index % Vectors] =
                    finish(products[index / Vectors][index % Vectors], row + index / Vectors);
              }
              store_block<Isa>(sums, rescale == nullptr ? nullptr : rescale + row,
                               out + row * out_pitch + column, out_pitch);
            });
  });
}

/// One register block sums over all the strips, and so is stored once. Each row of a tile begins
/// with its weights as units.
template <class Isa, class Step>
void multiply_queries(const QuerySum<Real<Isa>>& sum, PrefetchQueue& prefetch) {
  using Unit = typename Step::Unit;
  constexpr int strip_steps = strip_rows<Isa> / Step::products;
  const std::ptrdiff_t pitch = packed_pitch(sum.width);
  for_each_panel<Isa>(sum.width, prefetch, [&](int column, int vectors, int rows_to_prefetch) {
    for_each_register_block<Isa>(
        sum.keys.size(), vectors, rows_to_prefetch,
        [=, &prefetch]<int Rows, int Vectors>(int row,
                                              int to_prefetch) __attribute__((always_inline)) {
          const int key = sum.keys.begin + row;
          LinePrefetcher<Isa> prefetcher = prefetch_rows<Isa>(
              prefetch, to_prefetch, static_cast<int>(sum.tiles.size()) * strip_steps);
          Vec<Isa> sums[Rows][Vectors];
          REGARD_UNROLL
          for (int index = 0; index < Rows * Vectors; ++index)
            sums[index / Vectors][index % Vectors] = Vec<Isa>{};
          const Unit* b = units_of<Unit>(sum.rows) + column;
          for (const ScoreTile<Real<Isa>>& tile : sum.tiles) {
            if (std::max(key, tile.keys.begin) < std::min(key + Rows, tile.keys.end)) {
              const int first = std::max(key + 1 - tile.diagonal, 0) / Step::products;
              sum_in_registers<Isa, Step, true>(
                  {units_of<Unit>(tile.data) + key * strip_rows<Isa> + first, strip_rows<Isa>, 1},
                  b + first * pitch, pitch, (tile.rows - 1) / Step::products + 1 - first,
                  LoadVector<Isa>(), sums, prefetcher);
            }
            b += strip_steps * pitch;
          }
          store_block<Isa>(sums, sum.out, key, column);
        });
  });
}

}  // namespace regard::cpu
