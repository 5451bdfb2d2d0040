// Attention's products on a bfloat16 dot instruction. It sums over pairs, so two steps of a sum
// share each 32-bit lane: neighbouring channels, keys or queries.
#pragma once

#include "cpu/kernels/rows.h"
#include "cpu/kernels/scores.h"
#include "cpu/products/tile_products.h"

namespace regard::cpu {

template <class Isa>
struct Paired {
  using Halves = typename Isa::Halves;

  /// It may alias, since weights are rounded to pairs where they lie.
  struct [[gnu::may_alias]] Pair {
    std::uint32_t bits;
  };

  struct Step {
    using Unit = Pair;
    static constexpr int products = 2;
    REGARD_INLINE static Vec<Isa> start(Vec<Isa> a, Vec<Isa> b) { return apply(a, b, Vec<Isa>{}); }
    REGARD_INLINE static Vec<Isa> apply(Vec<Isa> a, Vec<Isa> b, Vec<Isa> c) {
      return Isa::dot_pairs(a, b, c);
    }
  };

  static int pair_count(int count) { return (count + 1) / 2; }

  /// The vector of a row's pairs from number `pair` on, with zeros past the row's end.
  REGARD_INLINE static Vec<Isa> load_pairs(const std::byte* row, int pair,
                                           const RowLayout& format) {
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

  /// Any scale but a power of two would round the queries to bfloat16 again, so `score` applies it.
  static bool scales_queries(float scale) { return std::bit_cast<std::uint32_t>(scale) << 9 == 0; }

  static void pack_queries(const RowList<const std::byte>& queries, float scale, Packed* packed) {
    const float factor = scales_queries(scale) ? scale : 1;
    const auto pairs = [=, format = queries.format](const std::byte* row, int pair) {
      const Vec<Isa> both = load_pairs(row, pair, format);
      if (factor == 1) return both;
      const Vec<Isa> first = from_bits<Isa>(bits_of<Isa>(both) << 16) * factor;
      const Vec<Isa> second = from_bits<Isa>(bits_of<Isa>(both) & 0xffff0000) * factor;
      return from_bits<Isa>(bits_of<Isa>(first) >> 16 | bits_of<Isa>(second));
    };
    transpose_in<Isa>(queries, 0, pair_count(queries.format.width), pairs, units_of<Pair>(packed));
  }

  static KeyPanel pack_keys(const RowList<const std::byte>& keys, KeySpan span, Packed* packed) {
    const RowLayout format = keys.format;  // A copy that the stores cannot alias.
    const int pairs = pair_count(format.width);
    const std::ptrdiff_t pitch = packed_pitch(pairs);
    for (int key = span.begin; key < span.end; ++key) {
      for (int pair = 0; pair < pairs; pair += Isa::lanes) {
        store<Isa>(load_pairs(keys.row(key), pair, format),
                   units_of<Pair>(packed) + key * pitch + pair);
      }
    }
    return {.data = packed, .pitch = pitch, .width = pairs};
  }

  /// packed[pair][column] holds that column of two neighbouring rows.
  static bool pack_rows(const RowList<const std::byte>& rows, KeySpan span, bool finite_only,
                        Packed* packed) {
    constexpr std::uint16_t exponent = 0x7f80;
    const std::uint16_t tested = finite_only ? exponent : 0;
    const RowLayout format = rows.format;
    const std::ptrdiff_t pitch = packed_pitch(format.width);
    Halves lost{};
    for (int pair = span.begin / 2; pair < pair_count(span.end); ++pair) {
      for (int column = 0; column < format.width; column += 2 * Isa::lanes) {
        const auto filtered = [&](int row) {
          if (row < span.begin || row >= span.end) return Halves{};
          const auto all = reinterpret_cast<Halves>(load_pairs(rows.row(row), column / 2, format));
          const Halves kept = (all & tested) == exponent ? Halves{} : all;
          lost |= all ^ kept;
          return kept;
        };
        const Halves first = filtered(2 * pair);
        const Halves second = filtered(2 * pair + 1);
        Pair* out = units_of<Pair>(packed) + pair * pitch + column;
        store<Isa>(interleave<0>(first, second), out);
        if (column + Isa::lanes < format.width) {
          store<Isa>(interleave<Isa::lanes>(first, second), out + Isa::lanes);
        }
      }
    }
    const auto either = [](Vec<Isa> a, Vec<Isa> b) {
      return from_bits<Isa>(bits_of<Isa>(a) | bits_of<Isa>(b));
    };
    return bits_of<Isa>(across_lanes<Isa>(reinterpret_cast<Vec<Isa>>(lost), either))[0] != 0;
  }

  /// Pairs the elements from `Begin` on.
  template <int Begin>
  REGARD_INLINE static Vec<Isa> interleave(Halves first, Halves second) {
    return [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
      return reinterpret_cast<Vec<Isa>>(
          __builtin_shufflevector(first, second, (Begin + I / 2 + I % 2 * 2 * Isa::lanes)...));
    }(std::make_integer_sequence<int, 2 * Isa::lanes>());
  }

  static void score(const Packed* queries, const KeyPanel& keys, float scale,
                    const ScoreTile<float>& scores, PrefetchQueue& prefetch) {
    multiply_keys<Isa, Step>(queries, keys, scores, prefetch);
    if (scales_queries(scale)) return;
    transform<Isa>(scores,
                   [=](Vec<Isa> product, int /*key*/, int /*lane*/) { return product * scale; });
  }

  static void accumulate(const ScoreTile<float>& weights, const KeyPanel& values,
                         const float* rescale, float* out, PrefetchQueue& prefetch) {
    const KeySpan keys = weights.keys;
    alignas(cache_line) Pair pairs[tile_keys / 2 * strip_rows<Isa>];
    const ScoreTile<Pair> paired{.data = pairs,
                                 .keys = {.begin = keys.begin / 2, .end = pair_count(keys.end)},
                                 .vectors = weights.vectors,
                                 .rows = weights.rows,
                                 .diagonal = weights.diagonal};
    with_constant<Isa::strip_vectors>(weights.vectors, [&, data = weights.data]<int Vectors>() {
      static constexpr float zeros[strip_rows<Isa>] = {};
      for (int key = keys.begin & ~1; key < keys.end; key += 2) {
        const float* first = key < keys.begin ? zeros : data + key * strip_rows<Isa>;
        const float* second = key + 1 == keys.end ? zeros : data + (key + 1) * strip_rows<Isa>;
        REGARD_UNROLL
        for (int lane = 0; lane < Vectors * Isa::lanes; lane += Isa::lanes) {
          store<Isa>(Isa::round_to_pairs(load<Isa>(first + lane), load<Isa>(second + lane)),
                     pairs + key / 2 * strip_rows<Isa> + lane);
        }
      }
    });
    multiply_values<Isa, Step>(paired, values, rescale, out, prefetch);
  }

  /// Each key's weights are first rounded, in place, into the first half of their row.
  static void sum_over_queries(const QuerySum<float>& sum, PrefetchQueue& prefetch) {
    for (const ScoreTile<float> tile : sum.tiles) {
      for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
        float* row = tile.data + key * strip_rows<Isa>;
        for (int lane = 0; lane < tile.rows; lane += 2 * Isa::lanes) {
          store<Isa>(Isa::round_both(load<Isa>(row + lane), load<Isa>(row + lane + Isa::lanes)),
                     row + lane / 2);
        }
      }
    }
    multiply_queries<Isa, Step>(sum, prefetch);
  }
};

template <class Isa>
constexpr TileProducts<float> paired_products{.packs_to = &formats::bfloat16_pairs,
                                              .pack_queries = Paired<Isa>::pack_queries,
                                              .pack_keys = Paired<Isa>::pack_keys,
                                              .pack_rows = Paired<Isa>::pack_rows,
                                              .score = Paired<Isa>::score,
                                              .accumulate = Paired<Isa>::accumulate,
                                              .sum_over_queries = Paired<Isa>::sum_over_queries};

}  // namespace regard::cpu
