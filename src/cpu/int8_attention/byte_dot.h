// The dot product of four bytes, as a step of attention's register block.
#pragma once

#include "cpu/integers/dots.h"

namespace regard::cpu {

/// The left operand is unsigned, unless the ISA has only signed products. The right one is signed.
template <class Isa>
struct ByteDot {
  struct [[gnu::may_alias]] Unit {
    std::uint32_t bits;
  };
  static constexpr int products = 4;

  /// Without a dot instruction, two neighbouring products must fit in 16 bits together.
  static constexpr bool bounded = !has_dot<Isa> && !has_signed_dot<Isa>;
  /// What makes the signed codes of a lane a left operand, by exclusive or. It adds 128 to each.
  static constexpr std::uint32_t offset = has_signed_dot<Isa> ? 0 : 0x80808080;
  /// What a tile's largest weight is scaled to. Carried remainders may make its code one more.
  static constexpr float largest_weight = has_dot<Isa> ? 254 : bounded ? 127 : 126;

  REGARD_INLINE static Bits<Isa> add(Bits<Isa> sums, Bits<Isa> left, Bits<Isa> right) {
    if constexpr (bounded) {
      const Bits<Isa> four =
          Isa::multiply_halves(Isa::multiply_bytes(left, right), Bits<Isa>{} + 0x00010001);
      keep_in_register<Isa>(sums);  // After the addition, it would cost a move.
      return sums + four;
    } else {
      sums = DotBlock<Isa, dot_for<Isa>(255), 1, 1>::apply(sums, left, right);
      keep_in_register<Isa>(sums);
      return sums;
    }
  }

  /// What a sum with `right` starts from, to take the left operand's offset off again.
  REGARD_INLINE static Bits<Isa> without_offset(Bits<Isa> sums, Bits<Isa> right) {
    return sums - add(Bits<Isa>{}, Bits<Isa>{} + offset, right);
  }

  REGARD_INLINE static Bits<Isa> apply(Vec<Isa> left, Vec<Isa> right, Bits<Isa> sums) {
    return add(sums, bits_of<Isa>(left), bits_of<Isa>(right));
  }
  REGARD_INLINE static Bits<Isa> start(Vec<Isa> left, Vec<Isa> right) {
    return apply(left, right, Bits<Isa>{});
  }
};

/// The largest weight of a tile counts as at least this, so that one can divide by it.
constexpr float least_weight = 1e-35F;

}  // namespace regard::cpu
