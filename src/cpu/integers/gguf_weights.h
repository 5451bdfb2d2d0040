// The quantised types of GGUF files, with their fields in the order that the file has them.
#pragma once

#include "cpu/integers/codes.h"

namespace regard::cpu {

/// A unit is one block, and begins with its scale. If it is affine, its offset follows.
template <class Isa, const Format& Stored>
struct SmallUnit {
  static constexpr const Format& format = Stored;
  Fields<Isa> fields;

  REGARD_INLINE SmallUnit(Fields<Isa> segment, int block)
      : fields(segment.from(block * Stored.unit_bytes)) {}
  REGARD_INLINE Vec<Isa> scale(int /*half*/) const { return fields.float16(0); }
  REGARD_INLINE Vec<Isa> offset() const { return fields.float16(2); }

  /// The loader has put the fifth bit of input 4i + j in bit i of the word's byte j.
  REGARD_INLINE Bits<Isa> five_bits(int byte, int step) const {
    const Bits<Isa> high = fields.word(byte);
    return fields.nibbles(byte + 4, step) |
           ((step < 4 ? high << (4 - step) : high >> (step - 4)) & 0x10101010);
  }
};

/// The loader has added 128 to its codes.
template <class Isa>
struct Q80 : SmallUnit<Isa, formats::q8_0> {
  static constexpr Codes codes{Scaling::block, 255, 128};
  REGARD_INLINE Q80(Fields<Isa> segment, int block) : Q80::SmallUnit(segment, block) {}
  REGARD_INLINE Bits<Isa> step(int i) const { return this->fields.word(2 + 4 * i); }
};

template <class Isa>
struct Q40 : SmallUnit<Isa, formats::q4_0> {
  static constexpr Codes codes{Scaling::block, 15, 8};
  REGARD_INLINE Q40(Fields<Isa> segment, int block) : Q40::SmallUnit(segment, block) {}
  REGARD_INLINE Bits<Isa> step(int i) const { return this->fields.nibbles(2, i); }
};

template <class Isa>
struct Q41 : SmallUnit<Isa, formats::q4_1> {
  static constexpr Codes codes{Scaling::affine, 15};
  REGARD_INLINE Q41(Fields<Isa> segment, int block) : Q41::SmallUnit(segment, block) {}
  REGARD_INLINE Bits<Isa> step(int i) const { return this->fields.nibbles(4, i); }
};

template <class Isa>
struct Q50 : SmallUnit<Isa, formats::q5_0> {
  static constexpr Codes codes{Scaling::block, 31, 16};
  REGARD_INLINE Q50(Fields<Isa> segment, int block) : Q50::SmallUnit(segment, block) {}
  REGARD_INLINE Bits<Isa> step(int i) const { return this->five_bits(2, i); }
};

template <class Isa>
struct Q51 : SmallUnit<Isa, formats::q5_1> {
  static constexpr Codes codes{Scaling::affine, 31};
  REGARD_INLINE Q51(Fields<Isa> segment, int block) : Q51::SmallUnit(segment, block) {}
  REGARD_INLINE Bits<Isa> step(int i) const { return this->five_bits(4, i); }
};

template <class Isa>
struct Iq4Nl : SmallUnit<Isa, formats::iq4_nl> {
  static constexpr Codes codes{Scaling::block, 255, 128};
  /// The type's uneven levels, plus 128.
  static constexpr std::uint8_t levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                              129, 141, 153, 166, 181, 197, 217, 241};
  REGARD_INLINE Iq4Nl(Fields<Isa> segment, int block) : Iq4Nl::SmallUnit(segment, block) {}
  REGARD_INLINE Bits<Isa> step(int i) const {
    return Isa::look_up(levels, this->fields.nibbles(2, i));
  }
};

/// Q4_K and Q5_K. A unit is a segment, with two float16 factors and 12 bytes that hold a scale and
/// a minimum of 6 bits for each block. Q5_K's 32 bytes of fifth bits come before the nibbles.
template <class Isa, const Format& Stored, int Width>
struct AffineUnit {
  static constexpr const Format& format = Stored;
  static constexpr Codes codes{Scaling::affine, (1 << Width) - 1};
  Fields<Isa> fields;
  int block;

  REGARD_INLINE Bits<Isa> step(int i) const {
    const int nibbles = Width == 4 ? 16 : 48;
    const Bits<Isa> low =
        fields.word(nibbles + block / 2 * 32 + 4 * i) >> (block % 2 * 4) & low_nibbles;
    if constexpr (Width == 4) return low;
    return low | (fields.word(16 + 4 * i) >> block << 4 & 0x10101010);
  }
  REGARD_INLINE Vec<Isa> scale(int /*half*/) const { return fields.float16(0) * six_bits(0); }
  REGARD_INLINE Vec<Isa> offset() const { return -fields.float16(2) * six_bits(1); }

  /// The last four blocks have their low bits in the third word, and their high ones in what the
  /// first four leave free.
  REGARD_INLINE Vec<Isa> six_bits(int which) const {
    const int shift = block % 4 * 8;
    const Bits<Isa> own = fields.word(4 + 4 * which) >> shift;
    return to_floats<Isa>(
        block < 4 ? own & 63 : (fields.word(12) >> (shift + 4 * which) & 15) | (own >> 2 & 48));
  }
};
template <class Isa>
using Q4K = AffineUnit<Isa, formats::q4_k, 4>;
template <class Isa>
using Q5K = AffineUnit<Isa, formats::q5_k, 5>;

/// 128 bytes of nibbles, 64 of the two high bits, 16 signed scales and their float16 factor.
template <class Isa>
struct Q6K {
  static constexpr const Format& format = formats::q6_k;
  static constexpr Codes codes{Scaling::half_block, 63, 32};
  Fields<Isa> fields;
  int block;

  REGARD_INLINE Bits<Isa> step(int i) const {
    const Bits<Isa> low =
        fields.word(block / 4 * 64 + block % 2 * 32 + 4 * i) >> (block / 2 % 2 * 4);
    const Bits<Isa> high = fields.word(128 + block / 4 * 32 + 4 * i) >> (block % 4 * 2);
    return (low & low_nibbles) | (high << 4 & 0x30303030);
  }
  REGARD_INLINE Vec<Isa> scale(int half) const {
    const Bits<Isa> top = fields.word(192 + block / 2 * 4) << (24 - block % 2 * 16 - half * 8);
    return fields.float16(208) *
           to_floats<Isa>(reinterpret_cast<Bits<Isa>>(reinterpret_cast<Ints<Isa>>(top) >> 24));
  }
};

}  // namespace regard::cpu
