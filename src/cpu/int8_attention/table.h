// Gathers one ISA's kernels for int8 attention into a row of the product table.
#pragma once

#include "cpu/int8_attention/decode.h"
#include "cpu/int8_attention/strips.h"

namespace regard::cpu {

/// `Isa` has the strips of the target whose other kernels run with these, and `int8_fewest`.
template <class Isa>
consteval Int8Kernels<float> make_int8_kernels() noexcept {
  Int8Kernels<float> kernels{.strips = {.packs_to = &formats::int8_quads,
                                        .pack_queries = Int8Queries<Isa>::pack,
                                        .pack_keys = pack_int8_keys<Isa>,
                                        .pack_rows = pack_int8_values<Isa>,
                                        .score = score_int8<Isa>,
                                        .accumulate = accumulate_int8<Isa>,
                                        .sum_over_queries = nullptr},
                             .fewest = Isa::int8_fewest};
  if constexpr (!ByteDot<Isa>::bounded) {
    kernels.decode = {.channels = Int8Decode<Isa>::channels,
                      .pack_queries = Int8Decode<Isa>::pack_queries,
                      .score = Int8Decode<Isa>::score,
                      .accumulate = Int8Decode<Isa>::accumulate};
  }
  return kernels;
}

template <class Isa>
constexpr Int8Kernels<float> int8_kernels = make_int8_kernels<Isa>();

template <class Isa>
consteval ProductRow int8_attention_row() noexcept {
  return {&formats::int8, &formats::int8, &int8_kernels<Isa>};
}

}  // namespace regard::cpu
