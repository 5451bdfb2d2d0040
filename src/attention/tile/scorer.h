// From queries and keys to the scores that the softmax sees. The forward and the backward pass both
// go through this, so they get the same scores to the bit.
#pragma once

#include <algorithm>
#include <bit>

#include "attention/mask/classifier.h"
#include "attention/problem.h"
#include "attention/program/runner.h"
#include "attention/tile/kernel_choice.h"
#include "attention/tile/operands.h"
#include "base/scratch.h"

namespace regard {

/// Where a tile of scores lies, as a score term needs to know it.
struct TilePlace {
  const Problem& problem;
  const Sequence& sequence;
  const Strip& strip;
  int64_t first_key;

  InputSlice slice(const Input& input) const { return input.slice(sequence.index, problem.batch); }

  /// Of the first row and the last. Here and below, positions count from the tile's first key.
  std::pair<int64_t, int64_t> positions() const {
    const int64_t offset = sequence.query_offset - first_key;
    return {strip.first_query + offset, strip.last_query + offset};
  }

  /// Calls `visit(lane, head, position)` for each row.
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      visit(lane, head, query + sequence.query_offset - first_key);
    });
  }
};

/// One worker's. Each option is a pass over the tile, so a full tile without options costs nothing
/// beyond its product.
template <class Real>
class Scorer {
 public:
  using ScoreTile = cpu::ScoreTile<Real>;

  Scorer(const Problem& problem, const cpu::TileKernels<Real>& kernels,
         const Classifier& classifier, Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        classifier_(classifier),
        keys_(arena.take<Real>(packed_size(problem.head_dim))),
        bias_(arena.take<Real>(tile_size(kernels))),
        draws_(arena.take<Real>(cpu::tile_keys / 2 * kernels.strip_rows)),
        row_scores_(arena.take<Real>(cpu::tile_keys * kernels.decode.most_rows)),
        program_(problem.program, kernels, arena) {}

  /// The elements that `pack_queries` writes. For additive scores, w follows the queries.
  int64_t queries_size() const { return (problem_.w ? 2 : 1) * w_offset(); }
  cpu::Packed* take_queries(Arena& arena) const { return take_packed<Real>(arena, queries_size()); }
  int64_t w_offset() const { return strip_size(problem_.head_dim, kernels_.strip_rows); }
  Real scale() const { return static_cast<Real>(problem_.scale); }

  void pack_queries(const QueryBlock& block, const Strip& strip, cpu::Packed* packed) const {
    const auto pack = block.decodes ? kernels_.decode.pack_queries : products(block).pack_queries;
    pack(strip.rows_in(block.sequence.q, problem_.head_dim), scale(), packed);
    if (block.sequence.w) {
      kernels_.load_strip(strip.rows_in(block.sequence.w, problem_.head_dim), 1,
                          cpu::units_of<Real>(packed) + w_offset());
    }
  }

  /// Makes this the tile that the functions below work on.
  void begin_tile(const QueryBlock& block, int64_t first_key, cpu::KeySpan needed) {
    block_ = &block;
    first_key_ = first_key;
    needed_ = needed;
    const KeyRows& keys = sequence().k;
    if (problem_.w) {  // Additive scores always read packed keys.
      kernels_.decode.pack_rows(keys.tile(block.kv_head(), first_key, needed), needed, false,
                                keys_);
    } else if (!block.decodes) {
      panel_ = key_panel(products(block), keys, block.kv_head(), first_key, needed,
                         cpu::as_packed(keys_));
    }
  }

  cpu::AdditiveInputs<Real> additive_inputs(const cpu::Packed* packed) const {
    const Real* queries = cpu::units_of<Real>(packed);
    return {.queries = queries,
            .w = queries + w_offset(),
            .keys = keys_,
            .head_dim = problem_.head_dim};
  }

  /// The scores, up to and including the softcap.
  void score(const cpu::Packed* queries, const ScoreTile& scores,
             cpu::PrefetchQueue& prefetch) const {
    if (problem_.w) {
      kernels_.additive_score(additive_inputs(queries), scores);
    } else if (block_->decodes) {
      to_strip(kernels_, score_rows(block_->strips[0], queries, {}), scores.data);
    } else {
      products(*block_).score(queries, panel_, scale(), scores, prefetch);
    }
    cap(scores);
  }

  /// The scores of a block that decodes, before any option.
  cpu::DecodeTile<Real> score_rows(const Strip& strip, const cpu::Packed* queries,
                                   const cpu::RowSegments& coming) const {
    const cpu::DecodeTile<Real> scores{.data = row_scores_, .keys = needed_, .rows = strip.rows};
    const KeyRows& keys = sequence().k;
    const int64_t head = strip.kv_head;
    const bool in_place = keys.has_segments(kernels_.lanes, problem_.invariant);
    if (!in_place)
      kernels_.decode.pack_rows(keys.tile(head, first_key_, needed_), needed_, false, keys_);
    kernels_.decode.score(queries,
                          in_place ? keys.segments(head, first_key_, needed_)
                                   : packed_segments(kernels_, keys_, problem_.head_dim),
                          scores, coming);
    return scores;
  }

  /// Whether `cap` or `adjust` would do more than hide.
  bool changes_scores(const TileClass& tile) const {
    const auto any = [](const auto&... term) { return (bool{term} || ...); };
    return problem_.softcap || problem_.program != nullptr || tile.biased ||
           std::apply(any, problem_.terms);
  }

  void hide(const Strip& strip, const cpu::DecodeTile<Real>& scores) const {
    KeyBits visible[cpu::max_strip_rows];
    classifier_.visible_keys(sequence(), strip, first_key_, visible);
    const KeyBits scored = key_bits(scores.keys.begin, scores.keys.end);
    for (int row = 0; row < scores.rows; ++row) {
      for (KeyBits hidden = scored & ~visible[row]; hidden != 0; hidden &= hidden - 1) {
        scores.row(row)[std::countr_zero(hidden)] = -infinity<Real>;
      }
    }
  }

  TilePlace place_of(const Strip& strip) const { return {problem_, sequence(), strip, first_key_}; }

  void cap(const ScoreTile& scores) const {
    if (problem_.softcap) kernels_.passes.softcap(scores, static_cast<Real>(*problem_.softcap));
  }

  /// The program, the score terms, the bias and the masks. Hiding comes last, so that it also hides
  /// a NaN.
  void adjust(const Strip& strip, const TileClass& tile, const ScoreTile& scores) const {
    if (problem_.program != nullptr) program_.run(program_tile(strip, scores), in_use(scores));
    const TilePlace place = place_of(strip);
    std::apply(
        [&](const auto&... term) { ((term ? term.add(kernels_, place, scores) : void()), ...); },
        problem_.terms);
    bias_and_hide(strip, tile, scores);
  }

  /// Takes the gradients of the last scores back through the program: see ProgramRunner.
  template <class Add>
  void differentiate_program(const Strip& strip, const ScoreTile& d_scores, const Add& add) const {
    program_.differentiate(program_tile(strip, d_scores), in_use(d_scores), add);
  }

  void bias_and_hide(const Strip& strip, const TileClass& tile, const ScoreTile& scores) const {
    if (tile.biased) add_bias(strip, scores);
    if (tile.masked) hide(strip, scores);
  }

  /// Decides which of the tile's weights dropout clears.
  void draw(const Strip& strip, const ScoreTile& tile) const {
    if (!problem_.dropout) return;
    cpu::DropoutCounters counters{.seed = problem_.dropout->seed,
                                  .sequence = static_cast<std::uint32_t>(sequence().index),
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
  void drop(const ScoreTile& tile) const {
    if (!problem_.dropout) return;
    kernels_.drop(tile, draws_, problem_.dropout->threshold,
                  static_cast<Real>(problem_.dropout->factor));
  }

 private:
  const Sequence& sequence() const { return block_->sequence; }
  const cpu::TileProducts<Real>& products(const QueryBlock& block) const {
    return kernels_.products_for(block.in_int8);
  }

  typename ProgramRunner<Real>::Tile program_tile(const Strip& strip, const ScoreTile& tile) const {
    return {sequence().index, strip, first_key_ + tile.keys.begin, tile.keys.size()};
  }

  Real* in_use(const ScoreTile& tile) const {
    return tile.data + tile.keys.begin * kernels_.strip_rows;
  }

  void add_bias(const Strip& strip, const ScoreTile& scores) const {
    // `load_strip` writes whole blocks of columns, which fit the tile only from its first key.
    kernels_.load_strip(strip.rows_in(sequence().bias, scores.keys.end, first_key_), 1, bias_);
    kernels_.passes.add_bias(scores, bias_);
  }

  void hide(const Strip& strip, const ScoreTile& scores) const {
    KeyBits visible[cpu::max_strip_rows];
    classifier_.visible_keys(sequence(), strip, first_key_, visible);
    std::fill(visible + strip.rows, visible + strip.vectors * kernels_.lanes, 0);
    kernels_.passes.hide(scores, visible);
  }

  const Problem& problem_;
  const cpu::TileKernels<Real>& kernels_;
  const Classifier& classifier_;
  Real* keys_;
  Real* bias_;
  Real* draws_;
  Real* row_scores_;
  ProgramRunner<Real> program_;
  cpu::KeyPanel panel_{};
  const QueryBlock* block_ = nullptr;
  cpu::KeySpan needed_;
  int64_t first_key_ = 0;
};

}  // namespace regard
