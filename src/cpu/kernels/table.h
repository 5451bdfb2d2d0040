// Gathers one ISA's kernels into the table that the algorithms call.
#pragma once

#include "cpu/integers/table.h"
#include "cpu/kernels/activations.h"
#include "cpu/kernels/additive.h"
#include "cpu/kernels/dropout.h"
#include "cpu/kernels/gradients.h"
#include "cpu/kernels/inspection.h"
#include "cpu/kernels/norms.h"
#include "cpu/kernels/probes.h"
#include "cpu/kernels/program.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/training.h"
#include "cpu/products/invariant_decode.h"
#include "cpu/products/matrices.h"
#include "cpu/products/panels.h"
#include "cpu/products/widening_products.h"

namespace regard::cpu {

/// Only a cache asks for them, and none holds float64.
template <class Isa>
consteval DecodeKernels<Real<Isa>> make_invariant_decode() noexcept {
  if constexpr (std::is_same_v<Real<Isa>, double>) {
    return {};
  } else {
    return {.most_rows = std::min(Isa::decode_rows, 2 * rows_at_once),
            .pack_queries = pack_query_rows<Isa>,
            .pack_rows = pack_rows<Isa>,
            .score = score_rows_in_order<Isa>,
            .absorb = absorb_rows<Isa, true>,
            .accumulate = accumulate_rows_in_order<Isa>};
  }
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
          .decode = {.most_rows = Isa::decode_rows,
                     .pack_queries = pack_query_rows<Isa>,
                     .pack_rows = pack_rows<Isa>,
                     .score = score_rows<Isa>,
                     .absorb = absorb_rows<Isa, false>,
                     .accumulate = accumulate_rows<Isa>},
          .invariant_decode = make_invariant_decode<Isa>(),
          .passes = score_passes<Isa>,
          .program = program_kernels<Isa>,
          .matrices = matrix_kernels<Isa>,
          .load_strip = load_strip<Isa>,
          .store_strip = store_strip<Isa>,
          .store_scaled = store_scaled<Isa>,
          .load_row = load_row<Isa>,
          .add_row = add_row<Isa>,
          .store_rows = store_rows<Isa>,
          .absorb = absorb<Isa>,
          .weigh = weigh<Isa>,
          .add_columns = add_columns<Isa>,
          .draw = draw<Isa>,
          .drop = drop<Isa>,
          .dot_strips = dot_strips<Isa>,
          .differentiate = differentiate<Isa>,
          .softcap_gradient = softcap_gradient<Isa>,
          .additive_score = additive_score<Isa>,
          .additive_gradients = additive_gradients<Isa>};
}

template <class Isa>
consteval LayerKernels make_layer_kernels() noexcept {
  return {.transpose = transpose_square<Isa>,
          .normalise = normalise<Isa>,
          .normalise_backward = normalise_backward<Isa>,
          .activate = activate<Isa>,
          .activate_backward = activate_backward<Isa>,
          .exponentiate = exponentiate<Isa>,
          .sum_squares = sum_squares<Isa>,
          .adam = adam<Isa>};
}

template <class Isa>
constexpr Kernels<Real<Isa>> kernels_of = make_kernels<Isa>();
template <class Isa>
constexpr LayerKernels layer_kernels_of = make_layer_kernels<Isa>();

/// The rows of the product table that need only fused multiply-adds, followed by `more`.
template <class Isa>
consteval auto make_float_rows(auto... more) noexcept {
  using namespace formats;
  constexpr const auto* tiles = &widening_products<Isa>;
  return std::to_array<ProductRow>({{&float32, &float32, tiles},
                                    {&float32, &bfloat16, tiles},
                                    {&float32, &float16, tiles},
                                    {&float32, &int8, tiles},
                                    {&bfloat16, &float32, tiles},
                                    {&bfloat16, &bfloat16, tiles},
                                    {&bfloat16, &float16, tiles},
                                    {&bfloat16, &int8, tiles},
                                    {&float16, &float32, tiles},
                                    {&float16, &bfloat16, tiles},
                                    {&float16, &float16, tiles},
                                    {&float16, &int8, tiles},
                                    {&float32, &float32, &panel_products<Isa, float>},
                                    {&float32, &bfloat16, &panel_products<Isa, BFloat16>},
                                    {&float32, &float16, &panel_products<Isa, Float16>},
                                    more...});
}

template <class Isa>
consteval Target make_target(std::string_view name, CpuFeatures needs,
                             std::span<const ProductRow> products,
                             double (*multiply_float64)(int64_t) = nullptr) noexcept {
  return {.name = name,
          .needs = needs,
          .kernels = &kernels_of<Isa>,
          .layers = &layer_kernels_of<Isa>,
          .products = products,
          .probes = {.multiply = exercise<Isa, FusedMultiplyAdd<Isa>>,
                     .multiply_integers = exercise_integers<Isa>,
                     .multiply_float64 = multiply_float64,
                     .read_through = read_through<Isa>}};
}

}  // namespace regard::cpu
