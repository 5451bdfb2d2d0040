// Gathers one ISA's kernels into the table that the algorithms call.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/additive.h"
#include "cpu/kernels/dropout.h"
#include "cpu/kernels/gradients.h"
#include "cpu/kernels/inspection.h"
#include "cpu/kernels/norms.h"
#include "cpu/kernels/probes.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/training.h"
#include "cpu/products/decode.h"
#include "cpu/products/panels.h"
#include "cpu/products/tile_products.h"

namespace regard::cpu {

/// The scale is in the packed queries already.
template <class Isa>
void score(const Real<Isa>* queries, const KeyPanel<Real<Isa>>& keys, Real<Isa> /*scale*/,
           const ScoreTile<Real<Isa>>& scores, PrefetchQueue& prefetch) {
  multiply_keys<Isa, FusedMultiplyAdd<Isa>>(queries, keys, scores, prefetch);
}

/// `Isa` is a struct from simd/ with three sizes added: `strip_vectors`, the vectors in a strip;
/// `accumulators`, the registers that a product may fill with sums; and `decode_rows`, the most
/// rows for which the decode kernels beat a strip.
template <class Isa>
consteval Kernels<Real<Isa>> make_kernels() noexcept {
  static_assert(Isa::lanes <= max_lanes && strip_rows<Isa> <= max_strip_rows);
  static_assert(Isa::decode_rows <= strip_rows<Isa>);
  return {.lanes = Isa::lanes,
          .strip_rows = strip_rows<Isa>,
          .products = {.steps_per_element = 1,
                       .pack_queries = load_strip<Isa>,
                       .pack_keys = pack_keys<Isa>,
                       .pack_rows = pack_rows<Isa>,
                       .score = score<Isa>,
                       .accumulate = multiply_values<Isa, FusedMultiplyAdd<Isa>>,
                       .sum_over_queries = multiply_queries<Isa, FusedMultiplyAdd<Isa>>,
                       .exercise = exercise<Isa, FusedMultiplyAdd<Isa>>},
          .decode = {.most_rows = Isa::decode_rows,
                     .pack_queries = pack_query_rows<Isa>,
                     .pack_rows = pack_rows<Isa>,
                     .score = score_rows<Isa>,
                     .absorb = absorb_rows<Isa>,
                     .accumulate = accumulate_rows<Isa>},
          .load_strip = load_strip<Isa>,
          .store_strip = store_strip<Isa>,
          .store_scaled = store_scaled<Isa>,
          .load_row = load_row<Isa>,
          .add_row = add_row<Isa>,
          .store_rows = store_rows<Isa>,
          .softcap = softcap<Isa>,
          .add_bias = add_bias<Isa>,
          .add_alibi = add_alibi<Isa>,
          .hide = hide<Isa>,
          .absorb = absorb<Isa>,
          .weigh = weigh<Isa>,
          .add_columns = add_columns<Isa>,
          .draw = draw<Isa>,
          .drop = drop<Isa>,
          .dot_strips = dot_strips<Isa>,
          .differentiate = differentiate<Isa>,
          .softcap_gradient = softcap_gradient<Isa>,
          .additive_score = additive_score<Isa>,
          .additive_gradients = additive_gradients<Isa>,
          .read_through = read_through<Isa>};
}

template <class Isa>
consteval LayerKernels make_layer_kernels() noexcept {
  return {.register_rows = register_rows<Isa>,
          .multiply = multiply_panels<Isa>,
          .widen = widen_run<Isa>,
          .transpose = transpose_square<Isa>,
          .normalise = normalise<Isa>,
          .normalise_backward = normalise_backward<Isa>,
          .activate = activate<Isa>,
          .activate_backward = activate_backward<Isa>,
          .exponentiate = exponentiate<Isa>,
          .sum_squares = sum_squares<Isa>,
          .adam = adam<Isa>};
}

}  // namespace regard::cpu
