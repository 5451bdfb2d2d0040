// The data that kernels take.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/quantised.h"
#include "base/shapes.h"
#include "regard/view.h"

namespace regard::cpu {

/// Keys in a tile. One 64-bit word then says which of them a query sees, and a strip's scores take
/// at most half of a 32 KB L1 cache.
constexpr int tile_keys = 64;

constexpr int cache_line = 64;
constexpr int max_lanes = 16;
constexpr int max_strip_rows = 64;

/// The distance between packed rows: whole vectors, and an odd number of cache lines, so that a
/// walk down a column spreads over all of the cache's sets.
constexpr int packed_pitch(int width) {
  return static_cast<int>(ceil_div(width, max_lanes) | 1) * max_lanes;
}

/// Keys [begin, end) of a tile.
struct KeySpan {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

/// How the elements of a row lie in the caller's memory. Strides are in bytes.
struct RowFormat {
  DType dtype;
  int width;
  int64_t column_stride;
  int group_shift = 0;  // For int8: see base/quantised.h.

  /// Of a contiguous row.
  constexpr int64_t bytes() const {
    return dtype == DType::int8 ? quantised_bytes(width, group_shift) : width * size_of(dtype);
  }
};

/// How much of a row is worth fetching ahead.
constexpr int64_t bytes_to_fetch(const RowFormat& format) {
  constexpr int64_t most = 1024;  // In a longer row the hardware's own prefetcher takes over.
  return format.column_stride == size_of(format.dtype) ? std::min(format.bytes(), most) : 0;
}

/// Equally spaced rows of the caller's.
template <class Byte>
struct BasicRowRun {
  Byte* data;
  int64_t row_stride;
  RowFormat format;

  Byte* row(int64_t index) const { return data + index * row_stride; }
};
using RowRun = BasicRowRun<const std::byte>;
using MutableRowRun = BasicRowRun<std::byte>;

/// Rows of the caller's at any addresses: one for each lane of a strip, or each key of a tile.
template <class Byte>
struct RowList {
  static_assert(max_strip_rows >= tile_keys);
  Byte* rows[max_strip_rows];
  int count;
  RowFormat format;

  Byte* row(int index) const { return rows[index]; }
};

/// The decode kernels finish this many keys before they start on the next, so that they read memory
/// at an even pace. Passes over a whole tile lost a fifth of the bandwidth on Zen 5.
constexpr int group_keys = 16;

/// A tile's keys or values as groups of equally spaced rows. A null group is not needed.
struct RowGroups {
  const std::byte* groups[tile_keys / group_keys];
  int64_t row_stride;
  RowFormat format;

  const std::byte* row(unsigned key) const {
    return groups[key / group_keys] + key % group_keys * row_stride;
  }
};

/// A strip is up to `strip_rows` queries, one in each vector lane. All that belongs to it is stored
/// as [index][strip_rows], of which the first `vectors` vectors are in use. A tile is the scores or
/// weights of one strip: [key of the tile][strip_rows].
template <class Real>
struct Tile {
  Real* data;
  KeySpan keys;
  int vectors;
};

/// A tile as the decode kernels hold it: [row][key of the tile].
template <class Real>
struct RowTile {
  Real* data;
  KeySpan keys;
  int rows;

  Real* row(int index) const { return data + index * tile_keys; }
};

/// A tile's keys as a product reads them: [key of the tile][pitch].
template <class Real>
struct KeyPanel {
  const Real* data;
  std::ptrdiff_t pitch;
  int width;
};

/// The online softmax of a strip: one value for each lane.
template <class Real>
struct Softmax {
  Real* max;              // The largest score so far; -inf before any.
  Real* sum;              // The sum of exp(score - max).
  Real* rescale;          // What the last tile multiplied the earlier sums by.
  Real* added = nullptr;  // The last tile's part of `sum`, if it is wanted.
};

/// Rows that the products fetch into the L2 cache, a little with each register block.
struct FetchQueue {
  struct Row {
    const std::byte* data;
    int64_t bytes;
  };
  static constexpr int64_t short_row = 1024;
  static constexpr int most_runs = 6;
  static constexpr int most_strips = 4;
  Row rows[most_runs * tile_keys + most_strips * 2 * max_strip_rows];
  int count = 0;
  int fetched = 0;

  /// `row(index)` gives the addresses. Rows that touch become one long row.
  template <class Address>
  void add(int begin, int end, int64_t bytes, const Address& row) {
    if (bytes == 0 || begin >= end) return;
    if (row(end - 1) - row(begin) == (end - 1 - begin) * bytes) {
      rows[count++] = {.data = row(begin), .bytes = (end - begin) * bytes};
      return;
    }
    for (int index = begin; index < end; ++index)
      rows[count++] = {.data = row(index), .bytes = bytes};
  }
};

/// What the backward pass knows of each row of a strip: one value for each lane.
template <class Real>
struct RowTerms {
  Real* max;
  Real* sum;   // 0 for a row that sees no key, and for a spare lane.
  Real* sink;  // The sink's part of `sum`.
  Real* mean;  // dO·O
  Real* d_lse;
};

/// What turns a strip's scores into its final weights w, and sums of those over one tile. Each has
/// one value for each lane.
template <class Real>
struct Weighing {
  const Real* max;
  const Real* normaliser;
  const Real* positions;  // From the tile's first key.
  Real* exponents;        // Σ w · (score - max)
  Real* distances;        // Σ w · |position - key|
  Real* top;              // The largest w.
};

/// out[key][column] = Σ_step wide[key][step] · rows[step][column], over the queries of a block.
template <class Real>
struct QuerySum {
  const Real* wide;
  int wide_pitch;
  const Real* rows;  // [steps][packed_pitch(width)]
  Real* out;         // [tile_keys][packed_pitch(width)]
  KeySpan keys;
  int steps;
  int width;
};

/// Where a tile lies among all of dropout's draws.
struct DropoutCounters {
  std::uint64_t seed;
  std::uint32_t sequence;
  std::uint32_t first_key;
  std::uint32_t heads[max_strip_rows];
  std::uint32_t queries[max_strip_rows];
};

/// The operands of additive scores, or their gradients. Keys are packed; the others are strips.
template <class Real, class Element = const Real>
struct AdditiveInputs {
  Element* queries;
  Element* w;
  Element* keys;
  int head_dim;
};

}  // namespace regard::cpu
