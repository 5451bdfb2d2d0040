// Attention's products on fused multiply-adds. Every format is widened to Real as it is packed.
#pragma once

#include "cpu/kernels/rows.h"
#include "cpu/products/tile_products.h"

namespace regard::cpu {

template <class Isa>
struct Widening {
  using Rows = RowList<const std::byte>;

  static void pack_queries(const Rows& queries, Real<Isa> scale, Packed* packed) {
    load_strip<Isa>(queries, scale, units_of<Real<Isa>>(packed));
  }

  static bool pack_rows(const Rows& rows, KeySpan span, bool finite_only, Packed* packed) {
    return cpu::pack_rows<Isa>(rows, span, finite_only, units_of<Real<Isa>>(packed));
  }

  static KeyPanel pack_keys(const Rows& keys, KeySpan span, Packed* packed) {
    pack_rows(keys, span, false, packed);
    return {.data = packed, .pitch = packed_pitch(keys.format.width), .width = keys.format.width};
  }

  /// The scale is in the packed queries already.
  static void score(const Packed* queries, const KeyPanel& keys, Real<Isa> /*scale*/,
                    const ScoreTile<Real<Isa>>& scores, PrefetchQueue& prefetch) {
    multiply_keys<Isa, FusedMultiplyAdd<Isa>>(queries, keys, scores, prefetch);
  }

  static void accumulate(const ScoreTile<Real<Isa>>& weights, const KeyPanel& values,
                         const Real<Isa>* rescale, Real<Isa>* out, PrefetchQueue& prefetch) {
    multiply_values<Isa, FusedMultiplyAdd<Isa>>(weights, values, rescale, out, prefetch);
  }
};

template <class Isa>
constexpr TileProducts<Real<Isa>> widening_products{
    .packs_to = &real_format<Real<Isa>>,
    .pack_queries = Widening<Isa>::pack_queries,
    .pack_keys = Widening<Isa>::pack_keys,
    .pack_rows = Widening<Isa>::pack_rows,
    .score = Widening<Isa>::score,
    .accumulate = Widening<Isa>::accumulate,
    .sum_over_queries = multiply_queries<Isa, FusedMultiplyAdd<Isa>>};

}  // namespace regard::cpu
