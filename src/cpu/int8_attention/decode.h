// The decode products in integers, on an int8 cache's codes where they lie.
//
// Keys go in fours. Each 128 bits of a vector, a quarter, are one group of a key's channels with
// its scale, so no shuffle of codes has to leave its quarter.
#pragma once

#include "cpu/int8_attention/byte_dot.h"
#include "cpu/integers/activations.h"
#include "cpu/kernels/rows.h"
#include "cpu/products/lane_sums.h"
#include "cpu/products/prefetcher.h"

namespace regard::cpu {

template <class Isa>
class Int8Decode {
 public:
  /// Rows are a multiple of this wide.
  static constexpr int channels = 4 * Isa::lanes;

  /// packed[row][channels][Query]. Like a key, a query has a scale for each group.
  static void pack_queries(const RowList<const std::byte>& queries, float scale, Packed* packed) {
    auto* query = units_of<Query>(packed);
    with_key_access<Isa>(queries.format, [&](const auto access) {
      for (int row = 0; row < queries.count; ++row) {
        for (int first = 0; first < queries.format.width; first += channels, ++query) {
          Vec<Isa> parts[4];
          for (int v = 0; v < 4; ++v)
            parts[v] = access.load(queries.row(row), first + v * Isa::lanes);
          round_query(parts, scale, *query);
        }
      }
    });
  }

  static void score(const Packed* queries, const RowSegments& keys, const DecodeTile<float>& scores,
                    const RowSegments& coming) {
    const int parts = keys.format.width / channels;
    const Prefetcher<Isa, step_lines> prefetcher(
        coming, static_cast<int>(ceil_div(scores.rows, few)), segment_keys / 4 * parts);
    for (int key = scores.keys.begin / segment_keys * segment_keys; key < scores.keys.end;
         key += segment_keys) {
      for_each_few(scores.rows, [&]<int Rows>(int row) {
        score_segment<Rows>(units_of<Query>(queries) + row * parts, keys.row(key), keys.row_stride,
                            keys.format.width, scores.row(row) + key,
                            prefetcher.begin_pass(key / segment_keys, row / few));
      });
    }
  }

  static void accumulate(const DecodeTile<float>& weights, const RowSegments& values,
                         const float* rescale, float* out, const RowSegments& coming) {
    const KeySpan keys{weights.keys.begin / segment_keys * segment_keys,
                       static_cast<int>(round_up(weights.keys.end, segment_keys))};
    // A page holds anything past its last key, and a NaN before the first must stay hidden.
    alignas(cache_line) float scales[tile_keys] = {};
    for (int first = keys.begin; first < keys.end; first += segment_keys) {
      const std::byte* scale = values.row(first) + values.format.width;
      const int64_t stride = values.row_stride;
      for (int key = 0; key < segment_keys; key += Isa::lanes) {
        [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
          const Ints<Isa> numbers = Ints<Isa>{Lane...} + first + key;
          const Vec<Isa> all{read<float>(scale + (key + Lane) * stride)...};
          store<Isa>(numbers >= weights.keys.begin && numbers < weights.keys.end ? all : Vec<Isa>{},
                     scales + first + key);
        }(std::make_integer_sequence<int, Isa::lanes>());
      }
    }
    const std::ptrdiff_t pitch = packed_pitch(values.format.width);
    const int passes =
        static_cast<int>(ceil_div(weights.rows, few)) * values.format.width / channels;
    const Prefetcher<Isa, step_lines> prefetcher(coming, passes, segment_keys / 4);
    int pass = 0;
    for_each_few(weights.rows, [&]<int Rows>(int first) {
      Weights rounded[Rows];
      for (int row = 0; row < Rows; ++row)
        round_weights(weights.row(first + row), scales, rounded[row]);
      for (int column = 0; column < values.format.width; column += channels) {
        add_values<Rows>(rounded, values, keys, column,
                         rescale == nullptr ? nullptr : rescale + first,
                         out + first * pitch + column, prefetcher, pass++);
      }
    });
  }

 private:
  using Dot = ByteDot<Isa>;
  static constexpr int quarters = Isa::lanes / 4;
  static constexpr int group = 1 << key_group_shift;
  /// As many rows as leave registers for their sums.
  static constexpr int few = Isa::accumulators / 6;
  /// What a step reads: four keys' channels, and their scales.
  static constexpr int step_lines = ceil_div(5 * channels, cache_line);
  using Cursor = PrefetchCursor<Isa, step_lines>;
  static_assert(group == 16 && !Dot::bounded);

  /// Each has one value for each group, in all four lanes of its quarter.
  struct [[gnu::may_alias]] Query {
    std::uint32_t codes[4][Isa::lanes];
    std::uint32_t start[Isa::lanes];
    float scale[Isa::lanes];
  };

  struct Weights {
    alignas(cache_line) std::int8_t codes[tile_keys];
    float step;
  };

  /// Calls `visit<Rows>(first row)` for a few rows at a time.
  template <class Visit>
  REGARD_INLINE static void for_each_few(int rows, const Visit& visit) {
    for (int row = 0; row < rows; row += few) {
      with_constant<few>(std::min(few, rows - row),
                         [&]<int Rows>() { visit.template operator()<Rows>(row); });
    }
  }

  /// Elements of `Size` bytes from `first` and `second` in turn, from each quarter's `Half`.
  template <int Size, int Half>
  REGARD_INLINE static Bits<Isa> zip(Bits<Isa> first, Bits<Isa> second) {
    using Bytes = typename VectorTypes<Isa>::Bytes;
    constexpr auto source = [](int byte) {
      const int element = byte % 16 / Size;
      return element % 2 * channels + byte / 16 * 16 + Half * 8 + element / 2 * Size + byte % Size;
    };
    return [&]<int... Byte>(std::integer_sequence<int, Byte...>) __attribute__((always_inline)) {
      return reinterpret_cast<Bits<Isa>>(__builtin_shufflevector(
          reinterpret_cast<Bytes>(first), reinterpret_cast<Bytes>(second), source(Byte)...));
    }(std::make_integer_sequence<int, channels>());
  }

  /// Of four rows: in each quarter, an element of `Size` bytes from each row, and then the next.
  template <int Size>
  REGARD_INLINE static void interleave(const std::byte* first, int64_t stride, Bits<Isa> (&to)[4]) {
    Bits<Isa> rows[4];  // Most straddle two cache lines, so each is loaded only once.
    REGARD_UNROLL
    for (int key = 0; key < 4; ++key) {
      rows[key] = bits_of<Isa>(load<Isa>(first + key * stride));
      keep_in_register<Isa>(rows[key]);
    }
    const Bits<Isa> low01 = zip<Size, 0>(rows[0], rows[1]);
    const Bits<Isa> low23 = zip<Size, 0>(rows[2], rows[3]);
    const Bits<Isa> high01 = zip<Size, 1>(rows[0], rows[1]);
    const Bits<Isa> high23 = zip<Size, 1>(rows[2], rows[3]);
    to[0] = zip<2 * Size, 0>(low01, low23);
    to[1] = zip<2 * Size, 1>(low01, low23);
    to[2] = zip<2 * Size, 0>(high01, high23);
    to[3] = zip<2 * Size, 1>(high01, high23);
  }

  static void round_query(const Vec<Isa> (&parts)[4], float scale, Query& query) {
    constexpr int group_vectors = group / Isa::lanes;
    Bits<Isa> codes[4];
    for (int first = 0; first < 4; first += group_vectors) {
      Vec<Isa> largest = Isa::broadcast(least_magnitude);
      for (int v = first; v < first + group_vectors; ++v)
        largest = larger_magnitude<Isa>(largest, parts[v]);
      float own = 0;
      const Vec<Isa> factor = choose_scale<Isa>(largest, own);
      std::fill_n(query.scale + first / group_vectors * 4, 4, own * scale);
      for (int v = first; v < first + group_vectors; ++v)
        codes[v] = bits_of<Isa>(Isa::fma(parts[v], factor, Isa::broadcast(rounding_shifter)));
    }
    std::int8_t bytes[channels];
    Isa::store_low_bytes(codes, bytes);
    interleave<4>(reinterpret_cast<const std::byte*>(bytes), 0, codes);
    Bits<Isa> start{};
    for (const Bits<Isa>& words : codes) start = Dot::without_offset(start, words);
    std::memcpy(query.codes, codes, sizeof codes);
    std::memcpy(query.start, &start, sizeof start);
  }

  /// [quarter][key], from four keys' runs of scales.
  REGARD_INLINE static Vec<Isa> gather_scales(const std::byte* first, int64_t stride) {
    const auto four = [=](int key) { return Isa::load_part(first + key * stride, 4 * quarters); };
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
      const auto pair = [](Vec<Isa> even, Vec<Isa> odd) __attribute__((always_inline)) {
        return __builtin_shufflevector(even, odd, (Lane % 2 * Isa::lanes + Lane / 4)...);
      };
      return __builtin_shufflevector(pair(four(0), four(1)), pair(four(2), four(3)),
                                     (Lane % 4 / 2 * Isa::lanes + Lane)...);
    }(std::make_integer_sequence<int, Isa::lanes>());
  }

  template <int Rows>
  [[gnu::noinline]] static void score_segment(const Query* queries, const std::byte* key,
                                              int64_t stride, int width, float* scores,
                                              Cursor cursor) {
    const int parts = width / channels;
    Vec<Isa> fours[Rows][segment_keys / 4];
    REGARD_PRAGMA(GCC unroll 1)
    for (int four = 0; four < segment_keys / 4; ++four, key += 4 * stride) {
      Vec<Isa> sums[Rows] = {};
      for (int part = 0; part < parts; ++part) {
        cursor.step();
        Bits<Isa> words[4];
        interleave<4>(key + part * channels, stride, words);
        const Vec<Isa> scales =
            gather_scales(key + width + part * quarters * sizeof(float), stride);
        REGARD_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Query& query = queries[row * parts + part];
          Bits<Isa> sum = bits_of<Isa>(load<Isa>(query.start));
          REGARD_UNROLL
          for (int i = 0; i < 4; ++i)
            sum = Dot::add(sum, words[i] ^ Dot::offset, bits_of<Isa>(load<Isa>(query.codes[i])));
          sums[row] = Isa::fma(to_floats<Isa>(sum) * scales, load<Isa>(query.scale), sums[row]);
        }
      }
      REGARD_UNROLL
      for (int row = 0; row < Rows; ++row) fours[row][four] = sums[row];
    }
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      for (int first = 0; first < segment_keys; first += Isa::lanes)
        store<Isa>(join_all<Isa, 4, quarters>(fours[row] + first / 4),
                   scores + row * tile_keys + first);
    }
  }

  /// Each lane gets the sum of itself and those before it.
  template <int Distance = 1>
  REGARD_INLINE static Bits<Isa> running_sums(Bits<Isa> x) {
    if constexpr (Distance == Isa::lanes) {
      return x;
    } else {
      return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
        return running_sums<2 * Distance>(
            x + __builtin_shufflevector(Bits<Isa>{}, x, (Lane + Isa::lanes - Distance)...));
      }(std::make_integer_sequence<int, Isa::lanes>());
    }
  }

  /// As strips.h does, but along the lanes, and so in fixed point.
  REGARD_INLINE static void round_weights(const float* weights, const float* scales, Weights& to) {
    // A code and so many bits stay below the 2^22 that a shifter takes.
    constexpr int fraction = 14;
    Vec<Isa> terms[tile_keys / Isa::lanes];
    Vec<Isa> largest = Isa::broadcast(least_weight);
    REGARD_UNROLL
    for (int v = 0; v < tile_keys / Isa::lanes; ++v) {
      const Vec<Isa> scale = load<Isa>(scales + v * Isa::lanes);
      terms[v] = scale == 0 ? scale : load<Isa>(weights + v * Isa::lanes) * scale;
      largest = larger_magnitude<Isa>(largest, terms[v]);
    }
    float step = 0;
    const Vec<Isa> factor = choose_scale<Isa, static_cast<int>(Dot::largest_weight)>(largest, step);
    constexpr float shifter = rounding_shifter / (1 << fraction);
    std::uint32_t total = 0;
    for (int first = 0; first < tile_keys / Isa::lanes; first += 4) {
      Bits<Isa> codes[4];
      REGARD_UNROLL
      for (int v = 0; v < 4; ++v) {
        const Bits<Isa> own =
            bits_of<Isa>(Isa::fma(terms[first + v], factor, Isa::broadcast(shifter))) -
            std::bit_cast<std::uint32_t>(shifter);
        const Bits<Isa> sums = running_sums(own);
        const Bits<Isa> after = sums + (total + (1U << (fraction - 1)));
        codes[v] = (after >> fraction) - ((after - own) >> fraction);
        total += sums[Isa::lanes - 1];
      }
      Isa::store_low_bytes(codes, to.codes + first * Isa::lanes);
    }
    const std::uint32_t count = std::max((total + (1U << (fraction - 1))) >> fraction, 1U);
    to.step = step * (static_cast<float>(total) / static_cast<float>(count << fraction));
  }

  template <int Rows>
  [[gnu::noinline]] static void add_values(const Weights* weights, const RowSegments& values,
                                           KeySpan keys, int column, const float* rescale,
                                           float* out,
                                           const Prefetcher<Isa, step_lines>& prefetcher,
                                           int pass) {
    const int64_t stride = values.row_stride;
    Bits<Isa> sums[Rows][4] = {};
    for (int key = keys.begin; key < keys.end;) {
      const std::byte* value = values.row(key) + column;
      Cursor cursor = prefetcher.begin_pass(key / segment_keys, pass);
      REGARD_PRAGMA(GCC unroll 1)
      for (const int end = key + segment_keys; key < end; key += 4, value += 4 * stride) {
        cursor.step();
        Bits<Isa> words[4];
        interleave<1>(value, stride, words);
        REGARD_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Bits<Isa> four = broadcast_word<Isa>(weights[row].codes + key);
          REGARD_UNROLL
          for (int v = 0; v < 4; ++v) sums[row][v] = Dot::add(sums[row][v], four, words[v]);
        }
      }
    }
    const std::ptrdiff_t pitch = packed_pitch(values.format.width);
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row, out += pitch) {
      Vec<Isa> ordered[4];
      order_channels(sums[row], ordered);
      REGARD_UNROLL
      for (int v = 0; v < 4; ++v) {
        Vec<Isa> sum = ordered[v] * weights[row].step;
        if (rescale != nullptr)
          sum = Isa::fma(Isa::broadcast(rescale[row]), load<Isa>(out + v * Isa::lanes), sum);
        store<Isa>(sum, out + v * Isa::lanes);
      }
    }
  }

  /// Quarter q of `sums[v]` has the four channels from 16q + 4v on.
  REGARD_INLINE static void order_channels(const Bits<Isa> (&sums)[4], Vec<Isa> (&to)[4]) {
    REGARD_UNROLL
    for (int v = 0; v < 4; ++v) to[v] = to_floats<Isa>(sums[v]);
    [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
      // Each round takes the even quarters of two vectors, and then their odd ones.
      REGARD_UNROLL
      for (int round = 1; round < quarters; round *= 2) {
        const Vec<Isa> from[4] = {to[0], to[1], to[2], to[3]};
        REGARD_UNROLL
        for (int v = 0; v < 2; ++v) {
          to[v] =
              __builtin_shufflevector(from[2 * v], from[2 * v + 1], (Lane / 4 * 8 + Lane % 4)...);
          to[v + 2] = __builtin_shufflevector(from[2 * v], from[2 * v + 1],
                                              (Lane / 4 * 8 + 4 + Lane % 4)...);
        }
      }
    }(std::make_integer_sequence<int, Isa::lanes>());
  }
};

}  // namespace regard::cpu
