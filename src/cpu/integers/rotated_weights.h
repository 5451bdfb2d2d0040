// The two formats that Regard quantises to. A segment begins with its float32 scale, which takes
// the rotation's factor off too. The rounding uses no fused operation, so every instruction set
// gives the same codes.
#pragma once

#include "cpu/integers/rotation.h"

namespace regard::cpu {

/// Rotates a vector's outputs, and scales them to lie within ±127. Returns the segment's scale.
template <class Isa>
Vec<Isa> rotate_and_scale(float* first, int inputs) {
  for (int input = 0; input < inputs; input += rotation_elements) {
    rotate_in_panel<Isa>(first + input * panel_columns);
  }
  float* const end = first + inputs * panel_columns;
  Vec<Isa> largest = Isa::broadcast(least_magnitude);
  for (const float* at = first; at < end; at += panel_columns) {
    largest = larger_magnitude<Isa>(largest, load<Isa>(at));
  }
  const Vec<Isa> factor = 127 / largest;
  for (float* at = first; at < end; at += panel_columns) store<Isa>(load<Isa>(at) * factor, at);
  return largest / (127.0F * rotation_elements);
}

template <class Isa>
REGARD_INLINE Vec<Isa> rounded(Vec<Isa> x) {
  return x + rounding_shifter - rounding_shifter;
}

/// Of the nearest integer.
template <class Isa>
REGARD_INLINE Bits<Isa> low_byte(Vec<Isa> x) {
  return bits_of<Isa>(x + rounding_shifter) & 0xff;
}

template <class Isa>
struct RotatedInt8 {
  static constexpr const Format& format = formats::rotated_int8;
  static constexpr Codes codes{Scaling::segment, 255, 128};
  Fields<Isa> fields;

  REGARD_INLINE RotatedInt8(Fields<Isa> segment, int block)
      : fields(segment.from(4 + block * block_elements)) {}
  REGARD_INLINE Bits<Isa> step(int i) const { return fields.word(4 * i); }

  static void quantise(float* panel, int blocks, std::byte* segment) {
    for (int output = 0; output < panel_columns; output += Isa::lanes) {
      std::byte* to = segment + output * 4;
      store<Isa>(rotate_and_scale<Isa>(panel + output, blocks * block_elements), to);
      for (int step = 0; step < blocks * block_steps; ++step) {
        Bits<Isa> word{};
        REGARD_UNROLL
        for (int i = 0; i < 4; ++i) {
          word |= low_byte<Isa>(load<Isa>(panel + (4 * step + i) * panel_columns + output))
                  << 8 * i;
        }
        store<Isa>(from_bits<Isa>(word ^ 0x80808080), to + (step + 1) * 4 * panel_columns);
      }
    }
  }
};

/// A decoder's last states may have outliers so large that their rotation is nearly flat, which
/// costs bounded activations two bits. On GPT-2 that would add two thirds to the KL divergence.
template <class Isa>
struct OutputInt8 : RotatedInt8<Isa> {
  static constexpr const Format& format = formats::output_int8;
  static constexpr Codes codes{Scaling::segment, 255, 128, true};
  REGARD_INLINE OutputInt8(Fields<Isa> segment, int block) : RotatedInt8<Isa>(segment, block) {}
};

/// A block has 16 even levels among the 256 of int8. A unit is two blocks: a word with the distance
/// and the lowest level of each, and then 16 bytes of nibbles for each.
template <class Isa>
struct RotatedInt4 {
  static constexpr const Format& format = formats::rotated_int4;
  static constexpr Codes codes{Scaling::nested, 15};
  Fields<Isa> fields;
  Bits<Isa> levels;

  REGARD_INLINE RotatedInt4(Fields<Isa> segment, int block)
      : fields(segment.from(8 + block / 2 * 36 + block % 2 * 16)),
        levels(segment.word(4 + block / 2 * 36) >> (block % 2 * 16)) {}
  REGARD_INLINE Bits<Isa> step(int i) const { return fields.nibbles(0, i); }
  REGARD_INLINE Bits<Isa> scale() const { return levels & 0xff; }
  REGARD_INLINE Bits<Isa> offset() const { return (levels >> 8 & 0xff) - 128; }

  static void quantise(float* panel, int blocks, std::byte* segment) {
    for (int output = 0; output < panel_columns; output += Isa::lanes) {
      const auto put = [&](int byte, Bits<Isa> word) {
        store<Isa>(from_bits<Isa>(word), segment + byte * panel_columns + output * 4);
      };
      put(0, bits_of<Isa>(rotate_and_scale<Isa>(panel + output, blocks * block_elements)));
      Bits<Isa> both{};
      for (int block = 0; block < blocks; ++block) {
        const float* first = panel + block * block_elements * panel_columns + output;
        const Levels best = search(first);
        both = both >> 16 | low_byte<Isa>(best.distance) << 16 |
               low_byte<Isa>(best.lowest + 128) << 24;
        put(4 + block / 2 * 36, both);
        const Vec<Isa> inverse = 1 / best.distance;
        for (int step = 0; step < 4; ++step) {
          Bits<Isa> word{};
          REGARD_UNROLL
          for (int i = 0; i < 8; ++i) {
            const Vec<Isa> x = load<Isa>(first + (i % 2 * 16 + 4 * step + i / 2) * panel_columns);
            word |= low_byte<Isa>(within((x - best.lowest) * inverse, 0, Isa::broadcast(15)))
                    << 4 * i;
          }
          put(8 + block / 2 * 36 + block % 2 * 16 + 4 * step, word);
        }
      }
    }
  }

 private:
  struct Levels {
    Vec<Isa> distance;
    Vec<Isa> lowest;
    Vec<Isa> error;
  };

  /// NaN gives `low`.
  REGARD_INLINE static Vec<Isa> within(Vec<Isa> x, float low, Vec<Isa> high) {
    const Vec<Isa> floor = Isa::broadcast(low);
    x = x > floor ? x : floor;
    return x < high ? x : high;
  }

  /// Rounds to these levels, and then moves them by the mean error.
  static Levels tried(const float* first, Vec<Isa> distance, Vec<Isa> lowest) {
    const Vec<Isa> inverse = 1 / distance;
    Vec<Isa> sum{};
    Vec<Isa> squares{};
    for (int input = 0; input < block_elements; ++input) {
      const Vec<Isa> place = (load<Isa>(first + input * panel_columns) - lowest) * inverse;
      const Vec<Isa> error = place - rounded<Isa>(within(place, 0, Isa::broadcast(15)));
      sum += error;
      squares += error * error;
    }
    const Vec<Isa> moved =
        within(rounded<Isa>(lowest + sum * distance / block_elements), -128, 127 - 15 * distance);
    const Vec<Isa> shift = (moved - lowest) * inverse;
    return {distance, moved,
            (squares - 2 * shift * sum + block_elements * shift * shift) * distance * distance};
  }

  /// The least squared error of nine choices near those that would just span the block.
  static Levels search(const float* first) {
    Vec<Isa> low = load<Isa>(first);
    Vec<Isa> high = low;
    for (int input = 1; input < block_elements; ++input) {
      const Vec<Isa> x = load<Isa>(first + input * panel_columns);
      low = x < low ? x : low;
      high = x > high ? x : high;
    }
    Levels best{Isa::broadcast(1), {}, Isa::broadcast(INFINITY)};
    for (const float wider : {0.0F, -1.0F, 1.0F}) {
      const Vec<Isa> distance =
          within(rounded<Isa>((high - low) / 15.5F) + wider, 1, Isa::broadcast(17));
      for (const float below : {7.5F, 7.2F, 7.8F}) {
        const Levels next = tried(first, distance, (low + high) / 2 - below * distance);
        const auto better = next.error < best.error;
        best = {better ? next.distance : best.distance, better ? next.lowest : best.lowest,
                better ? next.error : best.error};
      }
    }
    return best;
  }
};

/// int4 read as the int8 codes that its levels are.
template <class Isa>
struct Int4AsInt8 {
  static constexpr const Format& format = formats::rotated_int4;
  static constexpr Codes codes = RotatedInt8<Isa>::codes;
  RotatedInt4<Isa> narrow;

  REGARD_INLINE Int4AsInt8(Fields<Isa> segment, int block) : narrow(segment, block) {}
  /// No byte carries into the next.
  REGARD_INLINE Bits<Isa> step(int i) const {
    const auto distance = reinterpret_cast<Halves<Isa>>(spread_byte<Isa, 0>(narrow.levels)) & 0xff;
    return reinterpret_cast<Bits<Isa>>(reinterpret_cast<Halves<Isa>>(narrow.step(i)) * distance) +
           spread_byte<Isa, 1>(narrow.levels);
  }
};

}  // namespace regard::cpu
