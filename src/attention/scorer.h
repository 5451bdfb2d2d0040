// From queries and keys to the scores that the softmax sees. The forward and the backward pass both
// go through this, so they get the same scores to the bit.
#pragma once

#include <algorithm>

#include "attention/classifier.h"
#include "attention/problem.h"
#include "base/scratch.h"
#include "cpu/target.h"

namespace regard {

template <class Real>
cpu::Kernels<Real> kernels_for(const Problem& problem) {
  return cpu::active_kernels<Real>(problem.q.first().dtype == DType::bfloat16 && !problem.w);
}

/// The elements in a strip of `width` columns. Its kernels work on whole blocks of columns.
inline int64_t strip_size(int width, int64_t strip_rows) {
  return round_up(width, cpu::max_lanes) * strip_rows;
}

/// The elements in a tile of packed keys or values.
inline int64_t packed_size(int width) {
  return int64_t{cpu::tile_keys} * cpu::packed_pitch(width);
}

/// The keys where they lie, if they are contiguous rows of Real, and otherwise packed.
template <class Real>
cpu::KeyPanel<Real> key_panel(const cpu::Kernels<Real>& kernels, const cpu::RowRun& keys,
                              cpu::KeySpan span, Real* packed) {
  constexpr int64_t size = sizeof(Real);
  const int width = keys.format.width;
  if (size_of(keys.format.dtype) == size && keys.format.column_stride == size &&
      keys.row_stride == width * size && reinterpret_cast<std::uintptr_t>(keys.data) % size == 0) {
    return {.data = reinterpret_cast<const Real*>(keys.data), .pitch = width, .width = width};
  }
  return kernels.products.pack_keys(keys, span, packed);
}

/// One worker's. Each option is a pass over the tile, so a full tile without options costs nothing
/// beyond its product.
template <class Real>
class Scorer {
 public:
  using Tile = cpu::Tile<Real>;

  Scorer(const Problem& problem, const cpu::Kernels<Real>& kernels, const Classifier& classifier,
         Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        classifier_(classifier),
        keys_(arena.take<Real>(packed_size(problem.head_dim))),
        bias_(arena.take<Real>(cpu::tile_keys * kernels.strip_rows)),
        draws_(arena.take<Real>(cpu::tile_keys / 2 * kernels.strip_rows)) {}

  /// The elements that `pack_queries` writes. For additive scores, w follows the queries.
  int64_t queries_size() const { return (problem_.w ? 2 : 1) * w_offset(); }
  int64_t w_offset() const { return strip_size(problem_.head_dim, kernels_.strip_rows); }
  Real scale() const { return static_cast<Real>(problem_.scale); }

  void pack_queries(const Sequence& sequence, const Strip& strip, Real* packed) const {
    kernels_.products.pack_queries(strip.rows_in(sequence.q, problem_.head_dim), scale(), packed);
    if (sequence.w) {
      kernels_.load_strip(strip.rows_in(sequence.w, problem_.head_dim), 1, packed + w_offset());
    }
  }

  /// Makes this the tile that the functions below work on.
  void begin_tile(const Block& block, int64_t first_key, cpu::KeySpan needed) {
    sequence_ = &block.sequence;
    first_key_ = first_key;
    const cpu::RowRun keys = sequence_->k.run(block.kv_head(), first_key, problem_.head_dim);
    // Additive scores always read packed keys.
    panel_ = problem_.w ? kernels_.products.pack_keys(keys, needed, keys_)
                        : key_panel(kernels_, keys, needed, keys_);
  }

  cpu::AdditiveInputs<Real> additive_inputs(const Real* queries) const {
    return {.queries = queries,
            .w = queries + w_offset(),
            .keys = keys_,
            .head_dim = problem_.head_dim};
  }

  /// The scores, up to and including the softcap.
  void score(const Real* queries, const Tile& scores, cpu::FetchQueue& fetch) const {
    if (problem_.w) {
      kernels_.additive_score(additive_inputs(queries), scores);
    } else {
      kernels_.products.score(queries, panel_, scale(), scores, fetch);
    }
    if (problem_.softcap) kernels_.softcap(scores, static_cast<Real>(*problem_.softcap));
  }

  /// ALiBi, the bias and the masks. Hiding comes last, so that it also hides a NaN.
  void adjust(const Strip& strip, const TileClass& tile, const Tile& scores) const {
    if (sequence_->alibi_slopes) add_alibi(strip, scores);
    if (tile.biased) add_bias(strip, scores);
    if (tile.masked) hide(strip, scores);
  }

  /// Decides which of the tile's weights dropout clears.
  void draw(const Strip& strip, const Tile& tile) const {
    if (!problem_.dropout) return;
    cpu::DropoutCounters counters{.seed = problem_.dropout->seed,
                                  .sequence = static_cast<std::uint32_t>(sequence_->index),
                                  .first_key = static_cast<std::uint32_t>(first_key_),
                                  .heads = {},
                                  .queries = {}};
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      counters.heads[lane] = static_cast<std::uint32_t>(head);
      counters.queries[lane] = static_cast<std::uint32_t>(query);
    });
    kernels_.draw(counters, {.data = draws_, .keys = tile.keys, .vectors = tile.vectors});
  }

  /// Applies the last draw to weights, or to their gradients.
  void drop(const Tile& tile) const {
    if (!problem_.dropout) return;
    kernels_.drop(tile, draws_, problem_.dropout->threshold,
                  static_cast<Real>(problem_.dropout->factor));
  }

 private:
  void add_alibi(const Strip& strip, const Tile& scores) const {
    Real slopes[cpu::max_strip_rows] = {};
    Real positions[cpu::max_strip_rows] = {};
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      slopes[lane] = sequence_->alibi_slopes.template real<Real>(head);
      positions[lane] = static_cast<Real>(query + sequence_->query_offset - first_key_);
    });
    kernels_.add_alibi(scores, slopes, positions);
  }

  void add_bias(const Strip& strip, const Tile& scores) const {
    // `load_strip` writes whole blocks of columns, which fit the tile only from its first key.
    kernels_.load_strip(strip.rows_in(sequence_->bias, scores.keys.end, first_key_), 1, bias_);
    kernels_.add_bias(scores, bias_);
  }

  void hide(const Strip& strip, const Tile& scores) const {
    KeyBits visible[cpu::max_strip_rows];
    classifier_.visible_keys(*sequence_, strip, first_key_, visible);
    std::fill(visible + strip.rows, visible + strip.vectors * kernels_.lanes, 0);
    kernels_.hide(scores, visible);
  }

  const Problem& problem_;
  const cpu::Kernels<Real>& kernels_;
  const Classifier& classifier_;
  Real* keys_;
  Real* bias_;
  Real* draws_;
  cpu::KeyPanel<Real> panel_{};
  const Sequence* sequence_ = nullptr;
  int64_t first_key_ = 0;
};

}  // namespace regard
