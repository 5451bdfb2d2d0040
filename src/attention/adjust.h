// From q·k to the scores that the softmax sees.
#pragma once

#include "attention/classifier.h"
#include "attention/problem.h"
#include "cpu/target.h"

namespace regard {

/// Applies the options to one tile of one strip. A full tile without options costs nothing here.
template <class Real>
struct Adjuster {
  const Problem& problem;
  const cpu::Kernels<Real>& kernels;
  const Classifier& classifier;
  const Sequence& sequence;
  Real* spare;  // Room for one tile.

  void cap(const cpu::Tile<Real>& scores) const {
    if (problem.softcap) kernels.softcap(scores, static_cast<Real>(*problem.softcap));
  }

  /// ALiBi, the bias and the masks. Hiding comes last, so that it also hides a NaN.
  void shift_and_hide(const Strip& strip, int64_t first_key, const TileClass& tile,
                      const cpu::Tile<Real>& scores) const {
    if (sequence.alibi_slopes) add_alibi(strip, first_key, scores);
    if (tile.biased) add_bias(strip, first_key, scores);
    if (tile.masked) hide(strip, first_key, scores);
  }

 private:
  void add_alibi(const Strip& strip, int64_t first_key, const cpu::Tile<Real>& scores) const {
    Real slopes[cpu::max_strip_rows] = {};
    Real positions[cpu::max_strip_rows] = {};
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      slopes[lane] = read_real<Real>(sequence.alibi_slopes.at(head), sequence.alibi_slopes.dtype);
      positions[lane] = static_cast<Real>(query + sequence.query_offset - first_key);
    });
    kernels.add_alibi(scores, slopes, positions);
  }

  void add_bias(const Strip& strip, int64_t first_key, const cpu::Tile<Real>& scores) const {
    // `load_strip` writes whole blocks of columns, which fit the tile only from its first key.
    kernels.load_strip(strip.rows_in(sequence.bias, scores.keys.end, first_key), 1, spare);
    kernels.add_bias(scores, spare);
  }

  void hide(const Strip& strip, int64_t first_key, const cpu::Tile<Real>& scores) const {
    KeyBits visible[cpu::max_strip_rows];
    classifier.visible_keys(sequence, strip, first_key, visible);
    std::fill(visible + strip.rows, visible + strip.vectors * kernels.lanes, 0);
    kernels.hide(scores, visible);
  }
};

}  // namespace regard
