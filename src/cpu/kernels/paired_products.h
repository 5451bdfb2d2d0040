// The products on a bfloat16 dot instruction. It sums over pairs, so two steps of a sum share each
// 32-bit element: neighbouring channels, keys or queries. The product itself is the one in
// product.h.
#pragma once

#include "cpu/kernels/limits.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/tile_products.h"

namespace regard::cpu {

template <class Isa>
struct Paired {
  struct Step {
    static constexpr int products = 2;
    REGARD_INLINE static Vec<Isa> start(Vec<Isa> a, Vec<Isa> b) { return apply(a, b, Vec<Isa>{}); }
    REGARD_INLINE static Vec<Isa> apply(Vec<Isa> a, Vec<Isa> b, Vec<Isa> c) {
      return Isa::dot_pairs(a, b, c);
    }
  };

  static int pair_count(int count) { return (count + 1) / 2; }

  /// The vector of a row's pairs from number `pair` on, with zeros past the row's end.
  REGARD_INLINE static Vec<Isa> load_pairs(const std::byte* row, int pair,
                                           const RowFormat& format) {
    constexpr std::ptrdiff_t size = sizeof(BFloat16);
    const int first = 2 * pair;
    const int count = std::min(2 * Isa::lanes, format.width - first);
    if (format.column_stride == size && count == 2 * Isa::lanes) {
      return load<Isa>(row + first * size);
    }
    return gather_pairs(row + first * format.column_stride, format.column_stride, count);
  }

  [[gnu::noinline]] static Vec<Isa> gather_pairs(const std::byte* first, int64_t stride,
                                                 int count) {
    if (stride == sizeof(BFloat16)) return Isa::load_part(first, 2 * count);
    BFloat16 near[2 * Isa::lanes]{};
    for (int i = 0; i < count; ++i) near[i] = read<BFloat16>(first + i * stride);
    return load<Isa>(near);
  }

  /// Scaling would round the queries to bfloat16 again, so `score` applies the scale.
  static void pack_queries(const RowList<const std::byte>& queries, float /*scale*/,
                           float* packed) {
    const auto pairs = [&](const std::byte* row, int pair) {
      return load_pairs(row, pair, queries.format);
    };
    transpose_in<Isa>(queries, 0, pair_count(queries.format.width), pairs, packed);
  }

  static KeyPanel<float> pack_keys(const RowList<const std::byte>& keys, KeySpan span,
                                   float* packed) {
    const int pairs = pair_count(keys.format.width);
    const std::ptrdiff_t pitch = packed_pitch(pairs);
    for (int key = span.begin; key < span.end; ++key) {
      for (int pair = 0; pair < pairs; pair += Isa::lanes) {
        store<Isa>(load_pairs(keys.row(key), pair, keys.format), packed + key * pitch + pair);
      }
    }
    return {.data = packed, .pitch = pitch, .width = pairs};
  }

  /// packed[pair][column] holds that column of two neighbouring rows.
  template <class Filter>
  static void interleave(const RowList<const std::byte>& source, KeySpan span, float* packed,
                         Filter& filter) {
    const RowAccess<Isa, BFloat16> access(source.format);
    const std::ptrdiff_t pitch = packed_pitch(source.format.width);
    for (int pair = span.begin / 2; pair < pair_count(span.end); ++pair) {
      for (int column = 0; column < source.format.width; column += Isa::lanes) {
        const auto widened = [&](int row) {
          const bool inside = row >= span.begin && row < span.end;
          return inside ? bits_of<Isa>(filter(access.load(source.row(row), column))) : Bits<Isa>{};
        };
        store<Isa>(from_bits<Isa>(widened(2 * pair) >> 16 | widened(2 * pair + 1)),
                   packed + pair * pitch + column);
      }
    }
  }

  static bool pack_rows(const RowList<const std::byte>& rows, KeySpan span, bool finite_only,
                        float* packed) {
    const auto pack = [&](auto filter) {
      interleave(rows, span, packed, filter);
      return filter.met_others();
    };
    return finite_only ? pack(FiniteFilter<Isa>()) : pack(NoFilter<Isa>());
  }

  static void score(const float* queries, const KeyPanel<float>& keys, float scale,
                    const Tile<float>& scores, FetchQueue& fetch) {
    multiply_keys<Isa, Step>(queries, keys, scores, fetch);
    transform<Isa>(scores,
                   [=](Vec<Isa> product, int /*key*/, int /*lane*/) { return product * scale; });
  }

  static void accumulate(const Tile<float>& weights, const KeyPanel<float>& values,
                         const float* rescale, float* out, FetchQueue& fetch) {
    const KeySpan keys = weights.keys;
    alignas(cache_line) float pairs[tile_keys / 2 * strip_rows<Isa>];
    Tile<float> paired = weights;
    paired.data = pairs;
    paired.keys = {.begin = keys.begin / 2, .end = pair_count(keys.end)};
    transform<Isa>(paired, [=, data = weights.data](Vec<Isa> /*unused*/, int pair, int lane) {
      const auto weight = [&](int key) {
        const bool inside = key >= keys.begin && key < keys.end;
        return inside ? load<Isa>(data + key * strip_rows<Isa> + lane) : Vec<Isa>{};
      };
      return Isa::round_to_pairs(weight(2 * pair), weight(2 * pair + 1));
    });
    multiply_values<Isa, Step>(paired, values, rescale, out, fetch);
  }

  /// Each key's weights are first rounded, in place, into the first half of their row.
  static void sum_over_queries(const QuerySum<float>& sum, FetchQueue& fetch) {
    for (const Tile<float> tile : sum.tiles) {
      for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
        float* row = tile.data + key * strip_rows<Isa>;
        for (int lane = 0; lane < tile.rows; lane += Isa::lanes) {
          RowAccess<Isa, BFloat16>::store_whole(load<Isa>(row + lane),
                                                reinterpret_cast<std::byte*>(row), lane);
        }
      }
    }
    multiply_queries<Isa, Step>(sum, fetch);
  }
};

template <class Isa>
consteval Products<float> make_paired_products() {
  return {.steps_per_element = 2,
          .pack_queries = Paired<Isa>::pack_queries,
          .pack_keys = Paired<Isa>::pack_keys,
          .pack_rows = Paired<Isa>::pack_rows,
          .score = Paired<Isa>::score,
          .accumulate = Paired<Isa>::accumulate,
          .sum_over_queries = Paired<Isa>::sum_over_queries,
          .exercise = exercise<Isa, typename Paired<Isa>::Step>};
}

}  // namespace regard::cpu
