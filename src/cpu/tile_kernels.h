// The kernels of attention. Each handles a whole tile, so a call through these tables costs nothing
// that can be measured.
#pragma once

#include <cstdint>

#include "base/format.h"
#include "cpu/matrix_kernels.h"
#include "cpu/program_kernels.h"
#include "cpu/tiles.h"

namespace regard::cpu {

/// The matrix products for one pair of formats, and the packing that they want of their operands.
/// A packed operand never takes more memory than one of Real.
template <class Real>
struct TileProducts {
  /// Operands that have this format already need no packing.
  const Format* packs_to;

  /// This and `score` both get the scale, and exactly one of them applies it.
  void (*pack_queries)(const RowList<const std::byte>& queries, Real scale, Packed* packed);
  KeyPanel (*pack_keys)(const RowList<const std::byte>& keys, KeySpan span, Packed* packed);
  /// Values, or the `rows` of a QuerySum. `finite_only` packs NaN and Inf as 0, since a weight of 0
  /// would not hide them, and then the result says if there were any.
  bool (*pack_rows)(const RowList<const std::byte>& rows, KeySpan span, bool finite_only,
                    Packed* packed);

  void (*score)(const Packed* queries, const KeyPanel& keys, Real scale,
                const ScoreTile<Real>& scores, PrefetchQueue& prefetch);
  /// out[row] = out[row] · rescale[row] + Σ_key weights[key][row] · values[key], or just the sum if
  /// `rescale` is null. `out` has packed rows, and `values` whole vectors.
  void (*accumulate)(const ScoreTile<Real>& weights, const KeyPanel& values, const Real* rescale,
                     Real* out, PrefetchQueue& prefetch);
  /// May overwrite the tiles.
  void (*sum_over_queries)(const QuerySum<Real>& sum, PrefetchQueue& prefetch);
};

/// The options that change scores, each a pass over a tile.
template <class Real>
struct ScorePasses {
  void (*softcap)(const ScoreTile<Real>& scores, Real cap);
  /// `bias` is laid out as the tile is. Where it is -inf the score becomes -inf, even from NaN.
  void (*add_bias)(const ScoreTile<Real>& scores, const Real* bias);
  /// `positions` count from the tile's first key.
  void (*add_alibi)(const ScoreTile<Real>& scores, const Real* slopes, const Real* positions);
  /// d_slopes[lane] = -Σ_key d_scores[key][lane] · |positions[lane] - key|
  void (*sum_alibi)(const ScoreTile<Real>& d_scores, const Real* positions, Real* d_slopes);
  /// scores[key][lane] += terms[key · key_stride + lane]
  void (*add_terms)(const ScoreTile<Real>& scores, const Real* terms, int key_stride);
  /// The other way: sums[key · key_stride + lane] += d_scores[key][lane]
  void (*sum_terms)(const ScoreTile<Real>& d_scores, Real* sums, int key_stride);
  /// Sets to -inf each score whose bit is clear in its lane's word.
  void (*hide)(const ScoreTile<Real>& scores, const std::uint64_t* visible);
};

/// The kernels for a few rows. Their sums are [row][packed_pitch(width)], and their keys
/// and values contiguous rows of a vector or more. The products prefetch the rows `coming`
/// meanwhile.
template <class Real>
struct DecodeKernels {
  using Rows = RowList<const std::byte>;

  /// With more rows than this, a strip is faster. It is at most `strip_rows`.
  int most_rows;

  void (*pack_queries)(const Rows& queries, Real scale, Packed* packed);
  /// As in TileProducts, but always to Real.
  bool (*pack_rows)(const Rows& rows, KeySpan span, bool finite_only, Real* packed);
  void (*score)(const Packed* queries, const RowSegments& keys, const DecodeTile<Real>& scores,
                const RowSegments& coming);
  void (*absorb)(const DecodeTile<Real>& scores, const Softmax<Real>& softmax);
  /// May overwrite `weights`.
  void (*accumulate)(const DecodeTile<Real>& weights, const RowSegments& values,
                     const Real* rescale, Real* out, const RowSegments& coming);
  /// The same for what `pack_rows` gave.
  decltype(accumulate) accumulate_packed = accumulate;
};

/// The head sizes for which attention has integer products.
constexpr int narrowest_int8_head = 32;
constexpr int widest_int8_head = 576;

/// What takes the place of the exact products under `Precision::int8`. Null ones would be slower.
template <class Real>
struct Int8Kernels {
  TileProducts<Real> strips{};
  /// With fewer rows, or fewer keys, rounding them costs more than it saves. Heads under 64 need
  /// twice as many.
  int fewest = 0;

  /// For an int8 cache whose rows are multiples of `channels`.
  struct Decode {
    int channels = 0;
    decltype(DecodeKernels<Real>::pack_queries) pack_queries = nullptr;
    decltype(DecodeKernels<Real>::score) score = nullptr;
    decltype(DecodeKernels<Real>::accumulate) accumulate = nullptr;
  } decode{};
};

template <class Real>
struct Kernels {
  int lanes;
  int strip_rows;
  DecodeKernels<Real> decode;
  /// These give a row the bits that a strip of float32 queries does. They read only whole vectors.
  DecodeKernels<Real> invariant_decode;
  ScorePasses<Real> passes;
  ProgramKernels<Real> program;
  MatrixKernels<Real> matrices;

  /// strip[column][lane] = rows[lane][column] · factor. Spare lanes repeat the last row.
  void (*load_strip)(const RowList<const std::byte>& rows, Real factor, Real* strip);
  /// rows[lane][column] = strip[column][lane]
  void (*store_strip)(const Real* strip, const RowList<std::byte>& rows);
  /// rows[row] = packed[row] · factors[row]
  void (*store_scaled)(const Real* packed, const Real* factors, const RowList<std::byte>& rows);
  /// values[column] = row[column], where `values` has room for whole vectors.
  void (*load_row)(const std::byte* row, const RowLayout& format, Real* values);
  /// sum[column] += row[column] · weight, likewise.
  void (*add_row)(const std::byte* row, const RowLayout& format, Real weight, Real* sum);
  /// Sets rows[key] to packed[key] · factor, or adds that to it.
  void (*store_rows)(const Real* packed, KeySpan span, Real factor, bool add,
                     const MutableRowRun& rows);

  /// Turns scores into weights relative to the new maximum, and updates `softmax`.
  void (*absorb)(const ScoreTile<Real>& scores, const Softmax<Real>& softmax);

  /// Turns scores into final weights. A hidden key gets 0, even in a row that has NaN.
  void (*weigh)(const ScoreTile<Real>& scores, const Weighing<Real>& rows);
  /// Adds each key's vectors to its one vector in `sums`.
  void (*add_columns)(const ScoreTile<Real>& weights, Real* sums);

  /// Fills `draws` with a 16-bit random number for each of its keys and lanes.
  void (*draw)(const DropoutCounters& counters, const ScoreTile<Real>& draws);
  /// Clears the elements whose draw is below `threshold`, and multiplies the others by `factor`.
  void (*drop)(const ScoreTile<Real>& tile, const Real* draws, int threshold, Real factor);

  /// dots[lane] = Σ_column first[column][lane] · second[column][lane]
  void (*dot_strips)(const Real* first, const Real* second, int width, int vectors, Real* dots);
  /// Turns scores into weights, and the weights' gradients into the scores'. Both become 0 where
  /// the score is -inf, whatever they held.
  void (*differentiate)(const ScoreTile<Real>& scores, Real* d_weights, const RowTerms<Real>& rows);
  /// From the gradients of capped scores to those of the scores before the cap.
  void (*softcap_gradient)(const ScoreTile<Real>& d_scores, const Real* capped, Real cap);

  void (*additive_score)(const AdditiveInputs<Real>& inputs, const ScoreTile<Real>& scores);
  /// Adds to `sums`.
  void (*additive_gradients)(const AdditiveInputs<Real>& inputs, const ScoreTile<Real>& d_scores,
                             const AdditiveInputs<Real, Real>& sums);
};

/// All that one call of attention runs.
template <class Real>
struct TileKernels : Kernels<Real> {
  TileProducts<Real> products;
  /// Null unless the call's strips may use it.
  const Int8Kernels<Real>* int8 = nullptr;

  const TileProducts<Real>& products_for(bool in_int8) const {
    return in_int8 ? int8->strips : products;
  }
};

}  // namespace regard::cpu
