// The vector layer in plain C++, and the description of what each ISA's struct provides.
//
// `Vec` and `Bits` are the compiler's vector types, so arithmetic, comparisons, `?:` and shifts
// need no wrappers. Here they are 16 bytes, which the compiler maps to whatever the baseline CPU
// has.
#pragma once

#include "cpu/prelude.h"

namespace regard::cpu::simd {

template <class Number>
struct Portable {
  using Real = Number;
  using Word = std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>;
  using Vec [[gnu::vector_size(16)]] = Real;
  using Bits [[gnu::vector_size(16)]] = Word;
  using Wide [[gnu::vector_size(16)]] = std::uint64_t;
  static constexpr int lanes = 16 / sizeof(Real);

  static Vec broadcast(Real value) { return value - Vec{}; }

  /// a · b + c, fused where the hardware does that.
  static Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

  /// NaN if `b` is. Either result is allowed if only `a` is NaN.
  static Vec max(Vec a, Vec b) { return a > b ? a : b; }

  static Vec sqrt(Vec a) {
    for (int lane = 0; lane < lanes; ++lane) a[lane] = std::sqrt(a[lane]);
    return a;
  }

  /// The 64-bit products of each lane's low 32 bits.
  static Wide multiply_low_halves(Wide a, Wide b) { return (a & 0xffffffffU) * (b & 0xffffffffU); }

  /// An even number of bytes, fewer than a vector has. No others are touched, and they load as 0.
  static Vec load_part(const std::byte* address, int bytes) {
    Vec vector{};
    std::memcpy(&vector, address, bytes);
    return vector;
  }
  static void store_part(Vec vector, std::byte* address, int bytes) {
    std::memcpy(address, &vector, bytes);
  }

  /// Widens `lanes` 16-bit elements.
  template <class Element>
  static Vec load(Element /*type*/, const std::byte* address) {
    Vec vector{};
    for (int lane = 0; lane < lanes; ++lane) {
      vector[lane] = convert<Real>(read<Element>(address + lane * sizeof(Element)));
    }
    return vector;
  }

  /// Widens `lanes` signed bytes.
  static Vec load(std::int8_t /*type*/, const std::byte* address) {
    Vec vector{};
    for (int lane = 0; lane < lanes; ++lane) vector[lane] = read<std::int8_t>(address + lane);
    return vector;
  }

  /// Rounds to `lanes` 16-bit elements, ties to even.
  template <class Element>
  static void store(Element /*type*/, Vec vector, std::byte* address) {
    for (int lane = 0; lane < lanes; ++lane) {
      write(address + lane * sizeof(Element), convert<Element>(Real{vector[lane]}));
    }
  }

  /// For the integer products. An ISA has `dot_bytes` or `dot_signed_bytes`, or else the two
  /// operations that avx2.h makes a dot product of. To each lane of `sums` this adds the products
  /// of that lane's four unsigned bytes in `a` and four signed ones in `b`.
  static Bits dot_bytes(Bits sums, Bits a, Bits b) {
    using Halves [[gnu::vector_size(16)]] = std::int16_t;
    using Ints [[gnu::vector_size(16)]] = std::int32_t;
    const auto add = [&](Bits unsigned_bytes, Bits high_bytes) {
      const auto products =
          reinterpret_cast<Bits>(reinterpret_cast<Halves>(unsigned_bytes & 0x00ff00ff) *
                                 (reinterpret_cast<Halves>(high_bytes) >> 8));
      sums += reinterpret_cast<Bits>((reinterpret_cast<Ints>(products << 16) >> 16) +
                                     (reinterpret_cast<Ints>(products) >> 16));
    };
    add(a, b << 8);
    add(a >> 8, b);
    return sums;
  }

  /// Replaces each byte, which is below 16, by that entry of the table.
  static Bits look_up(const std::uint8_t (&table)[16], Bits indices) {
    auto bytes = std::bit_cast<std::array<std::uint8_t, 16>>(indices);
    for (std::uint8_t& byte : bytes) byte = table[byte];
    return std::bit_cast<Bits>(bytes);
  }

  /// Stores the low byte of each lane of four vectors.
  static void store_low_bytes(const Bits (&vectors)[4], std::int8_t* to) {
    for (const Bits& vector : vectors) {
      for (int lane = 0; lane < lanes; ++lane) *to++ = static_cast<std::int8_t>(vector[lane]);
    }
  }

  static void transpose(Vec (&rows)[lanes]) {
    for (int row = 0; row < lanes; ++row) {
      for (int column = 0; column < row; ++column) {
        const Real value = rows[row][column];
        rows[row][column] = rows[column][row];
        rows[column][row] = value;
      }
    }
  }
};

}  // namespace regard::cpu::simd
