// Rounds queries, keys and values to 8 bits. Each row has a scale that follows from that row alone,
// so no token's codes depend on another token, hidden or not.
#pragma once

#include "cpu/int8_attention/byte_dot.h"
#include "cpu/integers/activations.h"
#include "cpu/kernels/rows.h"

namespace regard::cpu {

/// A vector's worth of queries or keys, rotated together so that no row waits for its own scale.
/// NaN or Inf reaches a row's scale, and so all of its scores.
template <class Isa>
class RotatedRows {
 public:
  /// The product of two rotated rows is this many times too large.
  static constexpr float gain = rotation_elements;

  /// The bytes that `round` writes.
  static int padded(int width) { return static_cast<int>(round_up(width, 4 * Isa::lanes)); }

  /// Rows from `first` on, of which those outside `span` repeat its nearest. With `bounds_pairs`,
  /// each two neighbouring codes will add up to at most 128.
  RotatedRows(const RowList<const std::byte>& rows, int first, KeySpan span, bool bounds_pairs)
      : pitch_(padded(rows.format.width)) {
    const int width = rows.format.width;
    const int pitch = pitch_;
    with_key_access<Isa>(rows.format, [&](const auto access) {
      for (int i = 0; i < Isa::lanes; ++i) {
        read_row<Isa>(access, rows.row(std::clamp(first + i, span.begin, span.end - 1)), width,
                      [row = values_ + i * pitch](Vec<Isa> vector, int column) {
                        store<Isa>(vector, row + column);
                      });
      }
    });
    Vec<Isa> largest[Isa::lanes];
    for (int i = 0; i < Isa::lanes; ++i)
      largest[i] = rotate(values_ + i * pitch, width, bounds_pairs);
    Isa::transpose(largest);
    REGARD_UNROLL
    for (int i = 1; i < Isa::lanes; ++i) largest[0] = larger_magnitude<Isa>(largest[0], largest[i]);
    store<Isa>(127.0F / largest[0], factors_);
    scales_ = largest[0] * (1.0F / 127);
  }

  Vec<Isa> scales() const { return scales_; }

  /// Writes each row's codes, from -127 to 127 plus `offset`.
  void round(int offset, std::int8_t* codes) const {
    const Vec<Isa> shifter = Isa::broadcast(rounding_shifter + static_cast<float>(offset));
    for (int i = 0, at = 0, pitch = pitch_; i < Isa::lanes; ++i) {
      const Vec<Isa> factor = Isa::broadcast(factors_[i]);
      for (; at < (i + 1) * pitch; at += 4 * Isa::lanes) {
        Bits<Isa> four[4];
        REGARD_UNROLL
        for (int v = 0; v < 4; ++v)
          four[v] =
              bits_of<Isa>(Isa::fma(load<Isa>(values_ + at + v * Isa::lanes), factor, shifter));
        Isa::store_low_bytes(four, codes + at);
      }
    }
  }

 private:
  /// Returns the largest magnitude in each lane.
  REGARD_INLINE static Vec<Isa> rotate(float* row, int width, bool bounds_pairs) {
    Vec<Isa> largest = Isa::broadcast(least_magnitude);
    const auto keep = [&](Vec<Isa> vector, int column) __attribute__((always_inline)) {
      largest = larger_magnitude<Isa>(largest, vector);
      if (ByteDot<Isa>::bounded && bounds_pairs)
        largest = larger_magnitude<Isa>(largest, vector + swap_lanes<Isa, 1>(vector));
      store<Isa>(vector, row + column);
    };
    const auto end = static_cast<int>(round_up(width, Isa::lanes));
    int column = 0;
    for (; column + rotation_elements <= end; column += rotation_elements) {
      Vec<Isa> rotated[rotation_elements / Isa::lanes];
      rotate_channels<Isa>(row + column, rotated);
      REGARD_UNROLL
      for (int v = 0; v < rotation_elements / Isa::lanes; ++v)
        keep(rotated[v], column + v * Isa::lanes);
    }
    for (; column < end; column += Isa::lanes)  // The rest is rotated a vector at a time.
      keep(lane_butterflies<Isa>(load<Isa>(row + column)) * std::sqrt(gain / Isa::lanes), column);
    for (; column < padded(width); column += Isa::lanes) store<Isa>(Vec<Isa>{}, row + column);
    return largest;
  }

  alignas(cache_line) float values_[Isa::lanes * widest_int8_head];
  Vec<Isa> scales_;
  float factors_[Isa::lanes];
  int pitch_;
};

/// A strip of queries: its scales, what its sums start from, and then [four channels][strip_rows].
template <class Isa>
struct Int8Queries {
  static constexpr std::ptrdiff_t starts = strip_rows<Isa>;
  static constexpr std::ptrdiff_t codes = 2 * strip_rows<Isa>;

  static void pack(const RowList<const std::byte>& queries, float scale, Packed* packed) {
    const int width = queries.format.width;
    float* strip = units_of<float>(packed);
    const int pitch = RotatedRows<Isa>::padded(width);
    alignas(cache_line) std::int8_t rows[Isa::lanes * widest_int8_head];
    for (int first = 0; first < queries.count; first += Isa::lanes) {
      const RotatedRows<Isa> rotated(queries, first, {0, queries.count}, true);
      rotated.round(0, rows);
      store<Isa>(rotated.scales() * (scale / RotatedRows<Isa>::gain), strip + first);
      Bits<Isa> start{};
      for (int column = 0; column < width; column += 4 * Isa::lanes) {
        Vec<Isa> block[Isa::lanes];
        REGARD_UNROLL
        for (int i = 0; i < Isa::lanes; ++i) block[i] = load<Isa>(rows + i * pitch + column);
        Isa::transpose(block);
        REGARD_UNROLL
        for (int i = 0; i < Isa::lanes; ++i) {
          store<Isa>(block[i], strip + codes + (column / 4 + i) * strip_rows<Isa> + first);
          start = ByteDot<Isa>::without_offset(start, bits_of<Isa>(block[i]));
        }
      }
      store<Isa>(from_bits<Isa>(start), strip + starts + first);
    }
  }
};

/// A scale for each key of the tile, and then [key][four channels].
template <class Isa>
KeyPanel pack_int8_keys(const RowList<const std::byte>& keys, KeySpan span, Packed* packed) {
  const int width = keys.format.width;
  const std::ptrdiff_t pitch = RotatedRows<Isa>::padded(width);
  float* scales = units_of<float>(packed);
  auto* codes = reinterpret_cast<std::int8_t*>(scales + tile_keys);
  for (int first = span.begin / Isa::lanes * Isa::lanes; first < span.end; first += Isa::lanes) {
    const RotatedRows<Isa> rotated(keys, first, span, false);
    rotated.round(ByteDot<Isa>::offset & 0xff, codes + first * pitch);
    store<Isa>(rotated.scales(), scales + first);
  }
  return {packed, pitch / 4, static_cast<int>(round_up(width, Isa::lanes)) / 4};
}

/// A scale for each key's value, and then [four keys][packed_pitch(width)]. NaN and Inf
/// always become 0, and the result says if there were any.
template <class Isa>
bool pack_int8_values(const RowList<const std::byte>& values, KeySpan span, bool /*finite_only*/,
                      Packed* packed) {
  const int width = values.format.width;
  float* scales = units_of<float>(packed);
  FiniteFilter<Isa> filter;
  with_key_access<Isa>(values.format, [&](const auto access) {
    alignas(cache_line) float rows[4][widest_int8_head];
    for (int first = span.begin & ~3; first < span.end; first += 4) {
      Vec<Isa> factors[4];
      for (int i = 0; i < 4; ++i) {  // A key outside the span has no weight, so any row serves.
        const std::byte* row = values.row(std::clamp(first + i, span.begin, span.end - 1));
        Vec<Isa> largest = Isa::broadcast(least_magnitude);
        read_row<Isa>(access, row, width, [&](Vec<Isa> vector, int column) {
          vector = filter(vector);
          largest = larger_magnitude<Isa>(largest, vector);
          store<Isa>(vector, rows[i] + column);
        });
        factors[i] = choose_scale<Isa>(largest, scales[first + i]);
      }
      float* words = scales + tile_keys + first / 4 * packed_pitch(width);
      for (int column = 0; column < width; column += Isa::lanes) {
        Bits<Isa> word{};
        REGARD_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Vec<Isa> shifted =
              Isa::fma(load<Isa>(rows[i] + column), factors[i], Isa::broadcast(rounding_shifter));
          word |= (bits_of<Isa>(shifted) & 0xff) << 8 * i;
        }
        store<Isa>(from_bits<Isa>(word), words + column);
      }
    }
  });
  return filter.met_others();
}

}  // namespace regard::cpu
