// The boundary between the algorithms, which are compiled once, and the vector kernels, which are
// compiled for each instruction set. Every kernel handles a whole tile, so a call through this
// table costs nothing that can be measured.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/shapes.h"
#include "regard/view.h"

namespace regard::cpu {

/// Keys in a tile. One 64-bit word then says which of them a query sees, and a strip's scores take
/// at most half of a 32 KB L1 cache.
constexpr int tile_keys = 64;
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
};

/// Equally spaced rows of the caller's: the keys or values of a tile.
struct RowRun {
  const std::byte* data;
  int64_t row_stride;
  RowFormat format;

  const std::byte* row(int64_t index) const { return data + index * row_stride; }
};

/// Rows of the caller's at any addresses: one for each lane of a strip.
template <class Byte>
struct RowList {
  Byte* rows[max_strip_rows];
  int count;
  RowFormat format;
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

/// The online softmax of a strip: one value for each lane.
template <class Real>
struct Softmax {
  Real* max;      // The largest score so far; -inf before any.
  Real* sum;      // The sum of exp(score - max).
  Real* rescale;  // What the last tile multiplied the earlier sums by.
};

/// Rows that the products fetch into the L2 cache, a few between one register block and the next.
struct FetchQueue {
  struct Row {
    const std::byte* data;
    int64_t bytes;
  };
  Row rows[2 * tile_keys + 2 * max_strip_rows];
  int count = 0;
  int fetched = 0;
};

/// The two products of the forward pass, and the packing that each wants of its operands.
template <class Real>
struct Products {
  void (*pack_queries)(const RowList<const std::byte>& queries, Real scale, Real* packed);
  /// Both write [tile_keys][packed_pitch(width)].
  void (*pack_keys)(const RowRun& keys, KeySpan span, Real* packed);
  /// Packs NaN and Inf as 0, since a weight of 0 would not hide them, and says if it met any.
  bool (*pack_values)(const RowRun& values, KeySpan span, Real* packed);

  void (*score)(const Real* queries, const Real* keys, int head_dim, Real scale,
                const Tile<Real>& scores, FetchQueue& fetch);
  /// out = out · rescale + values·weights, or just the product if `rescale` is null. May overwrite
  /// `weights`.
  void (*accumulate)(const Tile<Real>& weights, const Real* values, int value_dim,
                     const Real* rescale, Real* out, FetchQueue& fetch);

  /// Runs the products' instruction on registers alone, and returns the operations done.
  double (*exercise)(int64_t rounds);
};

template <class Real>
struct Kernels {
  int lanes;
  int strip_rows;
  Products<Real> products;

  /// strip[column][lane] = rows[lane][column] · factor. Spare lanes repeat the last row.
  void (*load_strip)(const RowList<const std::byte>& rows, Real factor, Real* strip);
  /// rows[lane][column] = strip[column][lane] · factors[lane]
  void (*store_strip)(const Real* strip, const Real* factors, const RowList<std::byte>& rows);
  /// sum[column] += row[column] · weight, where `sum` has room for whole vectors.
  void (*add_row)(const std::byte* row, const RowFormat& format, Real weight, Real* sum);
  void (*store_row)(const Real* values, const RowFormat& format, std::byte* row);

  void (*softcap)(const Tile<Real>& scores, Real cap);
  /// `bias` is laid out as the tile is. Where it is -inf the score becomes -inf, even from NaN.
  void (*add_bias)(const Tile<Real>& scores, const Real* bias);
  /// `positions` count from the tile's first key.
  void (*add_alibi)(const Tile<Real>& scores, const Real* slopes, const Real* positions);
  /// Sets to -inf each score whose bit is clear in its lane's word.
  void (*hide)(const Tile<Real>& scores, const std::uint64_t* visible);
  /// Turns scores into weights relative to the new maximum, and updates `softmax`.
  void (*absorb)(const Tile<Real>& scores, const Softmax<Real>& softmax);

  /// Reads `count` values, a multiple of 256, as fast as memory gives them. Returns their sum.
  Real (*read_through)(const Real* values, int64_t count);
};

struct Target {
  std::string_view name;
  const Kernels<float>* kernels;
  /// Products for when q, k and v are all bfloat16, or null if they are widened like the rest.
  const Products<float>* bfloat16_products;
};

extern const Target scalar_target;
extern const Target avx2_target;
extern const Target avx512_target;
extern const Target avx512_bf16_target;
extern const Target neon_target;

extern const Kernels<float> avx512_kernels;
/// float64 has the portable path only.
extern const Kernels<double> float64_kernels;

/// The targets that this CPU runs, widest first.
std::span<const Target* const> available_targets();

/// The widest target, or the one that REGARD_ISA names. Throws if this CPU cannot run that one.
const Target& active_target();

/// Replaces the active target, so that one test program can cover them all.
void use_target(const Target& target);

/// The active kernels, with the products that suit these types of queries and keys.
template <class Real>
Kernels<Real> kernels_for(DType query_type, DType key_type);

}  // namespace regard::cpu
