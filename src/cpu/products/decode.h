// Attention for a few query rows. Channels fill the lanes, so no lane is wasted, and keys and
// values are widened in registers as they come from memory.
//
// The innermost functions are not inlined and take their arguments by value. Otherwise GCC reloads
// them after every store, and keeps pointers in vector registers.
#pragma once

#include "cpu/kernels/rows.h"
#include "cpu/products/lane_sums.h"
#include "cpu/products/lone_row.h"
#include "cpu/products/prefetcher.h"

namespace regard::cpu {

/// The keys that are scored at once, and the vectors of a value whose sums the registers hold. So
/// either product reads this many vectors in a step.
template <class Isa>
constexpr int step_vectors = Isa::accumulators >= 4 * rows_at_once ? 4 : 2;

/// The cache lines that a step reads. int8 has its scales besides.
template <class Isa, class Access>
constexpr int step_lines =
    ceil_div(step_vectors<Isa> * Isa::lanes * std::max<int64_t>(Access::size, 2), cache_line);

/// packed[row / rows_at_once][vector of the row][row % rows_at_once][lane]
template <class Isa>
void pack_query_rows(const RowList<const std::byte>& queries, Real<Isa> scale, Packed* packed) {
  const int width = queries.format.width;
  with_access<Isa>(queries.format, [&](const auto access) {
    for (int row = 0; row < queries.count; ++row) {
      Real<Isa>* first = units_of<Real<Isa>>(packed) +
                         (row - row % rows_at_once) * round_up(width, Isa::lanes) +
                         row % rows_at_once * Isa::lanes;
      read_row<Isa>(access, queries.row(row), width, [=](Vec<Isa> vector, int column) {
        store<Isa>(vector * scale, first + column * rows_at_once);
      });
    }
  });
}

/// A segment's rows, of which the first `count` exist.
struct Segment {
  const std::byte* first;
  int64_t stride;
  int count;
};

template <class Isa, bool Tail, class Access>
REGARD_INLINE Vec<Isa> load_key(const Access& access, const std::byte* key, std::ptrdiff_t column) {
  if constexpr (Tail) {
    return access.load_tail(key + column * Access::size);
  } else {
    return access.load_whole(key, column);
  }
}

/// Multiplies one vector of each key into `sums[row][key]`. The `First` step sets the sums.
template <class Isa, bool First, bool Tail, class Access, int Rows, int Keys>
REGARD_INLINE void score_step(const Access& access, const std::byte* const (&keys)[Keys],
                              const Real<Isa>* queries, std::ptrdiff_t column,
                              Vec<Isa> (&sums)[Rows][Keys]) {
  Vec<Isa> key[Keys];
  REGARD_UNROLL
  for (int k = 0; k < Keys; ++k) key[k] = load_key<Isa, Tail>(access, keys[k], column);
  REGARD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Vec<Isa> query = load<Isa>(queries + column * rows_at_once + row * Isa::lanes);
    REGARD_UNROLL
    for (int k = 0; k < Keys; ++k) {
      sums[row][k] = First ? query * key[k] : Isa::fma(query, key[k], sums[row][k]);
    }
  }
}

/// scores[row][key], for `Rows` rows and one segment of keys.
template <class Isa, int Rows, class Access, class Cursor>
[[gnu::noinline]] void score_segment(const Access access, const Segment& segment,
                                     const Real<Isa>* queries, Real<Isa>* scores, Cursor cursor) {
  constexpr int count = step_vectors<Isa>;
  constexpr int parts = segment_keys / count;
  const std::ptrdiff_t width = access.whole();
  Vec<Isa> joined[Rows][parts];
  const int64_t stride = segment.stride;
  const int64_t last = (segment.count - 1) * stride;
  int64_t offset = 0;
  REGARD_PRAGMA(GCC unroll 1)
  for (int part = 0; part < parts; ++part) {
    if (part * count >= segment.count) {
      REGARD_UNROLL
      for (int row = 0; row < Rows; ++row) joined[row][part] = Vec<Isa>{};
      continue;
    }
    const std::byte* keys[count];
    REGARD_UNROLL
    for (int k = 0; k < count; ++k, offset += stride)
      keys[k] = segment.first + std::min(offset, last);

    Vec<Isa> sums[Rows][count];
    cursor.step();
    score_step<Isa, true, false>(access, keys, queries, 0, sums);
    for (std::ptrdiff_t column = Isa::lanes; column < width; column += Isa::lanes) {
      cursor.step();
      score_step<Isa, false, false>(access, keys, queries, column, sums);
    }
    if constexpr (Access::has_tails) {
      if (width < access.width()) {
        cursor.step();
        score_step<Isa, false, true>(access, keys, queries, width, sums);
      }
    }
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row) joined[row][part] = join_all<Isa, 1, count>(sums[row]);
    cursor.wrap();
  }
  REGARD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    for (int key = 0; key < segment_keys; key += Isa::lanes) {
      store<Isa>(join_all<Isa, count, Isa::lanes / count>(joined[row] + key / count),
                 scores + row * tile_keys + key);
    }
  }
}

/// The scores of the tile's keys from `first` on.
template <class Isa, class Access>
REGARD_INLINE void score_segments(const Access access, const Real<Isa>* queries,
                                  const RowSegments& keys, int first,
                                  const DecodeTile<Real<Isa>>& scores, const RowSegments& coming) {
  const auto vectors = static_cast<int>(ceil_div(keys.format.width, Isa::lanes));
  const Prefetcher<Isa, step_lines<Isa, Access>> prefetcher(
      coming, static_cast<int>(ceil_div(scores.rows, rows_at_once)),
      segment_keys / step_vectors<Isa> * vectors);
  for (int key = first; key < scores.keys.end; key += segment_keys) {
    const Segment segment{keys.row(key), keys.row_stride, scores.keys.end - key};
    for (int row = 0; row < scores.rows; row += rows_at_once) {
      const auto cursor = prefetcher.begin_pass(key / segment_keys, row / rows_at_once);
      with_constant<rows_at_once>(std::min(rows_at_once, scores.rows - row), [&]<int Rows>() {
        score_segment<Isa, Rows>(access, segment, queries + row * vectors * Isa::lanes,
                                 scores.row(row) + key, cursor);
      });
    }
  }
}

template <class Isa>
void score_rows(const Packed* packed, const RowSegments& keys, const DecodeTile<Real<Isa>>& scores,
                const RowSegments& coming) {
  const Real<Isa>* queries = units_of<Real<Isa>>(packed);
  int first = scores.keys.begin / segment_keys * segment_keys;
  if (is_lone_row<Isa>(scores.rows, keys)) {
    first = with_distance<Isa>(
        coming, [&]<bool Far>() { return score_lone_row<Isa, Far>(queries, keys, scores); });
  }
  if (first >= scores.keys.end) return;
  with_key_access<Isa>(keys.format, [&](const auto access) {
    score_segments<Isa>(access, queries, keys, first, scores, coming);
  });
}

/// The sums of some rows, and where they go: out = out · keep + sums, or just the sums.
template <class Isa>
struct RowTargets {
  Real<Isa>* out;
  std::ptrdiff_t pitch;
  const Real<Isa>* keep;
};

/// Multiplies one value, by each row's weight on it, into `sums`. The `First` step sets them.
template <class Isa, bool First, bool Tail, class Access, int Rows, int Vectors>
REGARD_INLINE void accumulate_step(const Access& access, const std::byte* value,
                                   const Real<Isa>* weights, Vec<Isa> (&sums)[Rows][Vectors]) {
  Vec<Isa> weight[Rows];
  REGARD_UNROLL
  for (int row = 0; row < Rows; ++row) weight[row] = Isa::broadcast(weights[row * tile_keys]);
  REGARD_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    Vec<Isa> part;
    if constexpr (Tail) {
      part = access.load_tail(value);
    } else {
      part = Access::load_unscaled(value, v * Isa::lanes);
    }
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row)
      sums[row][v] = First ? weight[row] * part : Isa::fma(weight[row], part, sums[row][v]);
  }
}

/// `Rows` rows of weights times `Vectors` vectors of each value in a segment, or its `Tail`.
template <class Isa, int Rows, int Vectors, bool Tail, class Access, class Cursor>
[[gnu::noinline]] void accumulate_segment(const Access access, const Segment& segment,
                                          const Real<Isa>* weights, const RowTargets<Isa>& where,
                                          Cursor cursor) {
  const RowTargets<Isa> targets = where;
  const int64_t stride = segment.stride;
  const std::byte* value = segment.first;
  Vec<Isa> sums[Rows][Vectors];
  const Real<Isa>* const end = weights + segment.count;
  cursor.step();
  accumulate_step<Isa, true, Tail>(access, value, weights, sums);
  while (++weights != end) {
    value += stride;
    cursor.step();
    accumulate_step<Isa, false, Tail>(access, value, weights, sums);
  }
  REGARD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Real<Isa>* out = targets.out + row * targets.pitch;
    if (targets.keep != nullptr) {
      const Vec<Isa> keep = Isa::broadcast(targets.keep[row]);
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[row][v] = Isa::fma(keep, load<Isa>(out + v * Isa::lanes), sums[row][v]);
    }
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) store<Isa>(sums[row][v], out + v * Isa::lanes);
  }
}

/// An int8 value has one scale, which is cheaper to put into its weights than into its channels.
/// `weights.keys` lie in one segment.
template <class Isa>
REGARD_INLINE void scale_weights(const DecodeTile<Real<Isa>>& weights, const RowSegments& values) {
  const int first = weights.keys.begin / segment_keys * segment_keys;
  const std::byte* scale = values.row(first) + values.format.width;
  const int64_t stride = values.row_stride;
  for (int key = 0; key < segment_keys; key += Isa::lanes) {
    Vec<Isa> scales{};
    if (weights.keys.end == first + segment_keys) {
      scales = [&]<int... Lane>(std::integer_sequence<int, Lane...>)
                   __attribute__((always_inline)) {
                     return Vec<Isa>{read<float>(scale + (key + Lane) * stride)...};
                   }(std::make_integer_sequence<int, Isa::lanes>());
    } else {
      for (int lane = 0; lane < std::min(Isa::lanes, weights.keys.end - first - key); ++lane) {
        scales[lane] = read<float>(scale + (key + lane) * stride);
      }
    }
    for (int row = 0; row < weights.rows; ++row) {
      Real<Isa>* address = weights.row(row) + first + key;
      store<Isa>(load<Isa>(address) * scales, address);
    }
  }
}

/// `Rows` rows of weights times a segment's values, a panel of channels in each pass. Returns the
/// number of the next pass.
template <class Isa, int Rows, class Access, class NextRows>
REGARD_INLINE int accumulate_panels(const Access& access, Segment segment, const Real<Isa>* weights,
                                    RowTargets<Isa> targets, const NextRows& prefetcher,
                                    unsigned number, int pass) {
  constexpr int panel = step_vectors<Isa>;
  for (int left = access.whole() / Isa::lanes; left > 0; left -= panel) {
    const auto cursor = prefetcher.begin_pass(number, pass++);
    with_constant<panel>(std::min(panel, left), [&]<int Vectors>() __attribute__((always_inline)) {
      accumulate_segment<Isa, Rows, Vectors, false>(access, segment, weights, targets, cursor);
      segment.first += Vectors * Isa::lanes * Access::size;
      targets.out += Vectors * Isa::lanes;
    });
  }
  if constexpr (Access::has_tails) {
    if (access.whole() < access.width()) {
      accumulate_segment<Isa, Rows, 1, true>(access, segment, weights, targets,
                                             PrefetchCursor<Isa, 0>{});
    }
  }
  return pass;
}

template <class Isa, class Access>
REGARD_INLINE void accumulate_segments(const Access access, const DecodeTile<Real<Isa>> tile,
                                       const RowSegments& values, const Real<Isa>* keep,
                                       Real<Isa>* out, const RowSegments& coming) {
  const std::ptrdiff_t pitch = packed_pitch(values.format.width);
  const auto passes = static_cast<int>(ceil_div(access.whole() / Isa::lanes, step_vectors<Isa>) *
                                       ceil_div(tile.rows, rows_at_once));
  const Prefetcher<Isa, step_lines<Isa, Access>> prefetcher(coming, passes, segment_keys);
  for (unsigned key = tile.keys.begin, last = tile.keys.end; key < last;
       keep = ones<Real<Isa>>.data()) {
    const unsigned end = std::min((key / segment_keys + 1) * segment_keys, last);
    if constexpr (Access::size == 1) {
      scale_weights<Isa>({tile.data, {static_cast<int>(key), static_cast<int>(end)}, tile.rows},
                         values);
    }
    const Segment segment{values.row(key), values.row_stride, static_cast<int>(end - key)};
    for (int row = 0, pass = 0; row < tile.rows; row += rows_at_once) {
      const RowTargets<Isa> targets{out + row * pitch, pitch,
                                    keep == nullptr ? nullptr : keep + row};
      with_constant<rows_at_once>(
          std::min(rows_at_once, tile.rows - row), [&]<int Rows>() __attribute__((always_inline)) {
            pass = accumulate_panels<Isa, Rows>(access, segment, tile.row(row) + key, targets,
                                                prefetcher, key / segment_keys, pass);
          });
    }
    key = end;
  }
}

template <class Isa>
void accumulate_rows(const DecodeTile<Real<Isa>>& weights, const RowSegments& values,
                     const Real<Isa>* rescale, Real<Isa>* out, const RowSegments& coming) {
  if (is_lone_row<Isa>(weights.rows, values)) {
    return with_distance<Isa>(
        coming, [&]<bool Far>() { accumulate_lone_row<Isa, Far>(weights, values, rescale, out); });
  }
  with_key_access<Isa>(values.format, [&](const auto access) __attribute__((always_inline)) {
    accumulate_segments<Isa>(access, weights, values, rescale, out, coming);
  });
}

}  // namespace regard::cpu
