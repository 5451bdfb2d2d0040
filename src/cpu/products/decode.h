// Attention for a few query rows. Channels fill the lanes, so no lane is wasted, and keys and
// values are widened in registers as they come from memory.
//
// The innermost functions are not inlined and take their arguments by value. Otherwise GCC reloads
// them after every store, and keeps pointers in vector registers.
#pragma once

#include "cpu/products/prefetcher.h"
#include "cpu/products/lane_sums.h"
#include "cpu/products/lone_row.h"
#include "cpu/kernels/math.h"
#include "cpu/kernels/rows.h"

namespace regard::cpu {

/// The keys that are scored at once, and the vectors of a value whose sums the registers hold. So
/// either product reads this many vectors in a step.
template <class Isa>
constexpr int step_vectors = Isa::accumulators >= 4 * rows_at_once ? 4 : 2;

/// The cache lines that a step reads. int8 has its scales besides.
template <class Isa, class Access>
constexpr int step_lines =
    ceil_div(step_vectors<Isa> * Isa::lanes * std::max<int64_t>(Access::size, 2), cache_line);

/// packed[block of rows][vector of the row][row of the block][lane]
template <class Isa>
void pack_query_blocks(const RowList<const std::byte>& queries, Real<Isa> scale,
                       Real<Isa>* packed) {
  const int width = queries.format.width;
  with_access<Isa>(queries.format, [&](const auto access) {
    for (int row = 0; row < queries.count; ++row) {
      Real<Isa>* first = packed + (row - row % rows_at_once) * round_up(width, Isa::lanes) +
                         row % rows_at_once * Isa::lanes;
      read_row<Isa>(access, queries.row(row), width, [=](Vec<Isa> vector, int column) {
        store<Isa>(vector * scale, first + column * rows_at_once);
      });
    }
  });
}

/// A group's rows, of which the first `count` exist.
struct Group {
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

/// scores[row][key], for one block of rows and one group of keys.
template <class Isa, int Rows, class Access, class Cursor>
[[gnu::noinline]] void score_group(const Access access, const Group& group,
                                   const Real<Isa>* queries, Real<Isa>* scores, Cursor cursor) {
  constexpr int count = step_vectors<Isa>;
  constexpr int blocks = group_keys / count;
  const std::ptrdiff_t width = access.whole();
  Vec<Isa> joined[Rows][blocks];
  const int64_t stride = group.stride;
  const int64_t last = (group.count - 1) * stride;
  int64_t offset = 0;
  REGARD_PRAGMA(GCC unroll 1)
  for (int block = 0; block < blocks; ++block) {
    if (block * count >= group.count) {
      REGARD_UNROLL
      for (int row = 0; row < Rows; ++row) joined[row][block] = Vec<Isa>{};
      continue;
    }
    const std::byte* keys[count];
    REGARD_UNROLL
    for (int k = 0; k < count; ++k, offset += stride)
      keys[k] = group.first + std::min(offset, last);
    Vec<Isa> sums[Rows][count];
    const auto step =
        [&]<bool First, bool Tail = false>(std::ptrdiff_t column) __attribute__((always_inline)) {
          cursor.step();
          Vec<Isa> key[count];
          REGARD_UNROLL
          for (int k = 0; k < count; ++k) key[k] = load_key<Isa, Tail>(access, keys[k], column);
          REGARD_UNROLL
          for (int row = 0; row < Rows; ++row) {
            const Vec<Isa> query = load<Isa>(queries + column * rows_at_once + row * Isa::lanes);
            REGARD_UNROLL
            for (int k = 0; k < count; ++k) {
              sums[row][k] = First ? query * key[k] : Isa::fma(query, key[k], sums[row][k]);
            }
          }
        };
    step.template operator()<true>(0);
    for (std::ptrdiff_t column = Isa::lanes; column < width; column += Isa::lanes) {
      step.template operator()<false>(column);
    }
    if constexpr (Access::has_tails) {
      if (width < access.width()) step.template operator()<false, true>(width);
    }
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row) joined[row][block] = join_all<Isa, 1, count>(sums[row]);
    cursor.wrap();
  }
  REGARD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    for (int key = 0; key < group_keys; key += Isa::lanes) {
      store<Isa>(join_all<Isa, count, Isa::lanes / count>(joined[row] + key / count),
                 scores + row * tile_keys + key);
    }
  }
}

template <class Isa>
void score_rows(const Real<Isa>* queries, const RowGroups& keys, const RowTile<Real<Isa>>& scores,
                const RowGroups& coming) {
  int first = scores.keys.begin / group_keys * group_keys;
  if (is_lone_row<Isa>(scores.rows, keys)) {
    first = with_distance<Isa>(
        coming, [&]<bool Far>() { return score_lone_row<Isa, Far>(queries, keys, scores); });
  }
  if (first >= scores.keys.end) return;
  with_key_access<Isa>(keys.format, [&]<class Access>(const Access access) {
    const auto vectors = static_cast<int>(ceil_div(keys.format.width, Isa::lanes));
    const Fetcher<Isa, step_lines<Isa, Access>> fetcher(
        coming, static_cast<int>(ceil_div(scores.rows, rows_at_once)),
        group_keys / step_vectors<Isa> * vectors);
    for (int key = first; key < scores.keys.end; key += group_keys) {
      const Group group{keys.row(key), keys.row_stride, scores.keys.end - key};
      for (int row = 0; row < scores.rows; row += rows_at_once) {
        const auto cursor = fetcher.begin_pass(key / group_keys, row / rows_at_once);
        with_constant<rows_at_once>(std::min(rows_at_once, scores.rows - row), [&]<int Rows>() {
          score_group<Isa, Rows>(access, group, queries + row * vectors * Isa::lanes,
                                 scores.row(row) + key, cursor);
        });
      }
    }
  });
}

/// `absorb` for a RowTile. Each stage is a loop of its own, so that the rows' latencies overlap.
template <class Isa>
void absorb_rows(const RowTile<Real<Isa>>& scores, const Softmax<Real<Isa>>& state) {
  constexpr Real<Isa> hidden = -infinity<Real<Isa>>;
  const RowTile<Real<Isa>> tile = scores;
  const Softmax<Real<Isa>> softmax = state;
  const int begin = tile.keys.begin / Isa::lanes * Isa::lanes;
  const auto end = static_cast<int>(round_up(tile.keys.end, Isa::lanes));
  if (tile.keys.size() < end - begin) {
    Vec<Isa> numbers{};
    for (int lane = 0; lane < Isa::lanes; ++lane) numbers[lane] = static_cast<Real<Isa>>(lane);
    const auto first_seen = static_cast<Real<Isa>>(tile.keys.begin - begin);
    const auto last_seen = static_cast<Real<Isa>>(tile.keys.end - 1 - (end - Isa::lanes));
    for (int row = 0; row < tile.rows; ++row) {
      Real<Isa>* first = tile.row(row) + begin;
      Real<Isa>* last = tile.row(row) + end - Isa::lanes;
      store<Isa>(numbers < first_seen ? Isa::broadcast(hidden) : load<Isa>(first), first);
      store<Isa>(numbers > last_seen ? Isa::broadcast(hidden) : load<Isa>(last), last);
    }
  }
  const auto larger = [](Vec<Isa> a, Vec<Isa> b) { return Isa::max(a, b); };
  Real<Isa> origins[strip_rows<Isa>];
  for (int row = 0; row < tile.rows; ++row) {
    Vec<Isa> top = Isa::broadcast(softmax.max[row]);
    for (int key = begin; key < end; key += Isa::lanes)
      top = larger(top, load<Isa>(tile.row(row) + key));
    const Real<Isa> max = across_lanes<Isa>(top, larger)[0];
    origins[row] = max == hidden ? 0 : max;
    softmax.rescale[row] = exp<Isa>(Isa::broadcast(softmax.max[row] - origins[row]))[0];
    softmax.max[row] = max;
  }
  for (int row = 0; row < tile.rows; ++row) {
    const Vec<Isa> origin = Isa::broadcast(origins[row]);
    Vec<Isa> sum{};
    for (int key = begin; key < end; key += Isa::lanes) {
      const Vec<Isa> weight = exp<Isa>(load<Isa>(tile.row(row) + key) - origin);
      store<Isa>(weight, tile.row(row) + key);
      sum += weight;
    }
    const Real<Isa> added = sum_lanes<Isa>(sum);
    softmax.sum[row] = softmax.sum[row] * softmax.rescale[row] + added;
    if (softmax.added != nullptr) softmax.added[row] = added;
  }
}

/// The sums of some rows, and where they go: out = out · keep + sums, or just the sums.
template <class Isa>
struct RowTargets {
  Real<Isa>* out;
  std::ptrdiff_t pitch;
  const Real<Isa>* keep;
};

/// `Rows` rows of weights times `Vectors` vectors of each value in a group, or its `Tail`.
template <class Isa, int Rows, int Vectors, bool Tail, class Access, class Cursor>
[[gnu::noinline]] void accumulate_group(const Access access, const Group& group,
                                        const Real<Isa>* weights, const RowTargets<Isa>& where,
                                        Cursor cursor) {
  const RowTargets<Isa> targets = where;
  const int64_t stride = group.stride;
  const std::byte* value = group.first;
  Vec<Isa> sums[Rows][Vectors];
  const auto step = [&]<bool First>() __attribute__((always_inline)) {
    cursor.step();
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
  };
  const Real<Isa>* const end = weights + group.count;
  step.template operator()<true>();
  while (++weights != end) {
    value += stride;
    step.template operator()<false>();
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
/// `weights.keys` lie in one group.
template <class Isa>
REGARD_INLINE void scale_weights(const RowTile<Real<Isa>>& weights, const RowGroups& values) {
  const int first = weights.keys.begin / group_keys * group_keys;
  const std::byte* scale = values.row(first) + values.format.width;
  const int64_t stride = values.row_stride;
  for (int key = 0; key < group_keys; key += Isa::lanes) {
    Vec<Isa> scales{};
    if (weights.keys.end == first + group_keys) {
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

template <class Isa>
void accumulate_rows(const RowTile<Real<Isa>>& weights, const RowGroups& values,
                     const Real<Isa>* rescale, Real<Isa>* out, const RowGroups& coming) {
  if (is_lone_row<Isa>(weights.rows, values)) {
    return with_distance<Isa>(
        coming, [&]<bool Far>() { accumulate_lone_row<Isa, Far>(weights, values, rescale, out); });
  }
  with_key_access<Isa>(
      values.format, [&]<class Access>(const Access access) __attribute__((always_inline)) {
        constexpr int panel = step_vectors<Isa>;
        const RowTile<Real<Isa>> tile = weights;
        const std::ptrdiff_t pitch = packed_pitch(values.format.width);
        const int vectors = access.whole() / Isa::lanes;
        const auto passes =
            static_cast<int>(ceil_div(vectors, panel) * ceil_div(tile.rows, rows_at_once));
        const Fetcher<Isa, step_lines<Isa, Access>> fetcher(coming, passes, group_keys);
        const Real<Isa>* keep = rescale;
        for (unsigned key = tile.keys.begin, last = tile.keys.end; key < last;
             keep = ones<Real<Isa>>.data()) {
          const unsigned end = std::min((key / group_keys + 1) * group_keys, last);
          if constexpr (Access::size == 1)
            scale_weights<Isa>(
                {tile.data, {static_cast<int>(key), static_cast<int>(end)}, tile.rows}, values);
          const std::byte* const first = values.row(key);
          Group group{first, values.row_stride, static_cast<int>(end - key)};
          for (int row = 0, pass = 0; row < tile.rows; row += rows_at_once) {
            with_constant<rows_at_once>(
                std::min(rows_at_once, tile.rows - row),
                [&]<int Rows>() __attribute__((always_inline)) {
                  RowTargets<Isa> targets{out + row * pitch, pitch,
                                          keep == nullptr ? nullptr : keep + row};
                  group.first = first;
                  for (int left = vectors; left > 0; left -= panel) {
                    const auto cursor = fetcher.begin_pass(key / group_keys, pass++);
                    with_constant<panel>(std::min(panel, left),
                                         [&]<int Vectors>() __attribute__((always_inline)) {
                                           accumulate_group<Isa, Rows, Vectors, false>(
                                               access, group, tile.row(row) + key, targets, cursor);
                                           group.first += Vectors * Isa::lanes * Access::size;
                                           targets.out += Vectors * Isa::lanes;
                                         });
                  }
                  if constexpr (Access::has_tails) {
                    if (access.whole() == access.width()) return;
                    accumulate_group<Isa, Rows, 1, true>(access, group, tile.row(row) + key,
                                                         targets, FetchCursor<Isa, 0>{});
                  }
                });
          }
          key = end;
        }
      });
}

}  // namespace regard::cpu
