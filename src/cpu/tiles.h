// The data that kernels take.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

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

/// A factor of 1 for each row of a strip.
template <class Real>
constexpr auto ones = [] {
  std::array<Real, max_strip_rows> values{};
  values.fill(1);
  return values;
}();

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
struct RowLayout {
  DType dtype;
  int width;
  int64_t column_stride;
  int group_shift = 0;  // For int8: see base/quantised.h.

  /// Of a contiguous row.
  constexpr int64_t bytes() const {
    return dtype == DType::int8 ? quantised_bytes(width, group_shift) : width * size_of(dtype);
  }
};

/// Equally spaced rows of the caller's.
template <class Byte>
struct BasicRowRun {
  Byte* data;
  int64_t row_stride;
  RowLayout format;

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
  RowLayout format;

  Byte* row(int index) const { return rows[index]; }
};

/// The decode kernels finish this many keys before they start on the next, so that they read memory
/// at an even pace. Passes over a whole tile cost a Zen 5 a fifth of its bandwidth.
constexpr int segment_keys = 16;

/// A tile's keys or values as segments of equally spaced rows. A null segment is not needed.
struct RowSegments {
  const std::byte* segments[tile_keys / segment_keys];
  int64_t row_stride;
  RowLayout format;

  const std::byte* row(unsigned key) const {
    return segments[key / segment_keys] + key % segment_keys * row_stride;
  }
};

/// A strip is up to `strip_rows` queries, one in each vector lane. All that belongs to it is stored
/// as [index][strip_rows], of which the first `vectors` vectors are in use. A tile is the scores or
/// weights of one strip: [key of the tile][strip_rows].
template <class Real>
struct ScoreTile {
  Real* data;
  KeySpan keys;
  int vectors;
  int rows = 0;
  /// Lane l sees no key from `diagonal + l` on, and the products leave out most such pairs.
  int diagonal = tile_keys;
};

/// A tile as the decode kernels hold it: [row][key of the tile].
template <class Real>
struct DecodeTile {
  Real* data;
  KeySpan keys;
  int rows;

  Real* row(int index) const { return data + index * tile_keys; }
};

/// A byte of an operand that a product has packed. Only that product can read it.
enum class Packed : unsigned char {};

/// Real numbers, as a product that packs to their own format takes them, and the other way round.
template <class Real>
auto* as_packed(Real* values) {
  return reinterpret_cast<std::conditional_t<std::is_const_v<Real>, const Packed, Packed>*>(values);
}
template <class Unit, class Byte>
auto* units_of(Byte* packed) {
  return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const Unit, Unit>*>(packed);
}

/// A tile's keys or values as a product reads them: [key of the tile][pitch], in its format's
/// units.
struct KeyPanel {
  const Packed* data;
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

/// Rows that the products prefetch into the L2 cache, a little with each register block.
struct PrefetchQueue {
  struct Row {
    const std::byte* data;
    int64_t bytes;
  };
  /// Of a longer row only this much is prefetched: the hardware's own prefetcher then takes over.
  static constexpr int64_t short_row = 1024;
  static constexpr int most_runs = 6;
  static constexpr int most_strips = 4;
  Row rows[most_runs * tile_keys + most_strips * 2 * max_strip_rows];
  int count = 0;
  int prefetched = 0;

  /// Rows that touch become one long row.
  void add(const RowRun& run, int begin, int end) {
    if (run.format.column_stride != size_of(run.format.dtype) || begin >= end) return;
    const int64_t bytes = std::min(run.format.bytes(), short_row);
    if (run.row_stride == bytes) {
      rows[count++] = {.data = run.row(begin), .bytes = (end - begin) * bytes};
      return;
    }
    for (int index = begin; index < end; ++index)
      rows[count++] = {.data = run.row(index), .bytes = bytes};
  }
};

/// What the backward pass knows of each row of a strip: one value for each lane.
template <class Real>
struct RowTerms {
  Real* max;
  Real* sum;    // 0 for a row that sees no key, and for a spare lane.
  Real* sink;   // The sink's part of `sum`.
  Real* delta;  // dO·O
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

/// data[key · pitch + column] is set to a sum times `factor`, or has that added. Rows are whole
/// vectors.
template <class Real>
struct SumTarget {
  Real* data;
  std::ptrdiff_t pitch;
  Real factor = 1;
  bool adds = false;
  Real zero = 0;  // Added otherwise. Only -0 keeps the sign of every sum.
};

/// Σ_query tiles[key][query] · rows[query][column], over the strips of a block.
template <class Real>
struct QuerySum {
  std::span<const ScoreTile<Real>> tiles;  // Unless one is empty, it is 0 at the rest of `keys`.
  const Packed* rows;                      // [strip][strip_rows][packed_pitch(width)]
  SumTarget<Real> out;
  KeySpan keys;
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
