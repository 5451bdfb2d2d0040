// How a format's codes stand for weights, and what reads its fields from a panel.
//
// A format is a struct with its `codes`, and a constructor that takes a panel's segment, a block of
// that and a vector's first output. It then gives that block's `step(i)`, the unsigned codes of
// inputs 4i to 4i + 3, and its `scale` and `offset`.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

enum class Scaling : std::uint8_t {
  /// weight = (code - zero) · the segment's scale, after the rotation.
  segment,
  /// The same, with code · scale + offset in place of code - zero. Both are the block's integers.
  nested,
  /// weight = (code - zero) · the scale of a block, or of each half of it.
  block,
  half_block,
  /// weight = code · scale + offset
  affine,
};

struct Codes {
  Scaling scaling;
  int largest;
  int zero = 0;
  /// Whether its activations must keep all 8 bits, even where that takes longer.
  bool sensitive = false;
};

template <class Isa>
struct VectorTypes {
  // NOLINTBEGIN(modernize-use-using): GCC drops a dependent size from an alias.
  typedef std::int32_t Ints __attribute__((vector_size(sizeof(Vec<Isa>))));
  typedef std::uint16_t Halves __attribute__((vector_size(sizeof(Vec<Isa>))));
  typedef std::uint8_t Bytes __attribute__((vector_size(sizeof(Vec<Isa>))));
  // NOLINTEND(modernize-use-using)
};
template <class Isa>
using Ints = typename VectorTypes<Isa>::Ints;
template <class Isa>
using Halves = typename VectorTypes<Isa>::Halves;

/// Of signed lanes.
template <class Isa>
REGARD_INLINE Vec<Isa> to_floats(Bits<Isa> lanes) {
  return __builtin_convertvector(reinterpret_cast<Ints<Isa>>(lanes), Vec<Isa>);
}

template <class Isa>
REGARD_INLINE Bits<Isa> broadcast_word(const void* address) {
  std::uint32_t word = 0;
  std::memcpy(&word, address, sizeof word);
  return Bits<Isa>{} + word;
}

/// Integer sums may be added in any order, and the compiler would choose one that spills them.
template <class Isa>
REGARD_INLINE void keep_in_register([[maybe_unused]] Bits<Isa>& sum) {
#if defined(__x86_64__) && !defined(REGARD_SOFTWARE_ISA) && !defined(__clang__)
  asm("" : "+v"(sum));
#endif
}

/// Byte `Byte` of each lane, in all four of its bytes.
template <class Isa, int Byte>
REGARD_INLINE Bits<Isa> spread_byte(Bits<Isa> lanes) {
  const auto bytes = reinterpret_cast<typename VectorTypes<Isa>::Bytes>(lanes);
  return [&]<int... Index>(std::integer_sequence<int, Index...>) __attribute__((always_inline)) {
    return reinterpret_cast<Bits<Isa>>(
        __builtin_shufflevector(bytes, bytes, (Index / 4 * 4 + Byte)...));
  }(std::make_integer_sequence<int, sizeof bytes>());
}

/// Adding this to a float below 2^22 leaves the nearest integer in its low bits.
constexpr float rounding_shifter = 0x1.8p23F;
constexpr std::uint32_t low_nibbles = 0x0f0f0f0f;
constexpr int block_steps = block_elements / 4;

/// A vector's outputs in one unit of a panel. Fields go by their place in one output's unit.
template <class Isa>
struct Fields {
  const std::byte* unit;
  int output;

  REGARD_INLINE Fields from(int byte) const { return {unit + byte * panel_columns, output}; }
  REGARD_INLINE Vec<Isa> floats(int byte) const {
    return load<Isa>(unit + byte * panel_columns + output * 4);
  }
  REGARD_INLINE Bits<Isa> word(int byte) const { return bits_of<Isa>(floats(byte)); }
  REGARD_INLINE Vec<Isa> float16(int byte) const {
    return Isa::load(Float16{}, unit + byte * panel_columns + output * 2);
  }
  /// Of 16 bytes whose low nibbles are a block's first half.
  REGARD_INLINE Bits<Isa> nibbles(int byte, int step) const {
    return word(byte + step % 4 * 4) >> (step / 4 * 4) & low_nibbles;
  }
};

}  // namespace regard::cpu
