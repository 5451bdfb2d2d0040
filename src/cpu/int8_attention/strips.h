// Attention's two products on a strip, in integers. The softmax between them stays in float32.
#pragma once

#include "cpu/int8_attention/operands.h"
#include "cpu/products/tile_products.h"

namespace regard::cpu {

/// Without a dot instruction, a product takes three more registers.
template <class Isa>
constexpr int int8_accumulators = Isa::accumulators - (ByteDot<Isa>::bounded ? 3 : 0);

template <class Isa>
void score_int8(const Packed* queries, const KeyPanel& keys, float /*scale*/,
                const ScoreTile<float>& scores, PrefetchQueue& prefetch) {
  using Unit = typename ByteDot<Isa>::Unit;
  const std::ptrdiff_t pitch = keys.pitch;
  const int steps = keys.width;
  for_each_stair<Isa>(scores, [&](int lane, KeySpan span) __attribute__((always_inline)) {
    const float* strip = units_of<float>(queries) + lane;
    const float* scales = units_of<float>(keys.data) + span.begin;
    const Unit* a = units_of<Unit>(keys.data) + tile_keys + span.begin * pitch;
    float* c = scores.data + span.begin * strip_rows<Isa> + lane;
    for_each_register_block<Isa, 8, int8_accumulators<Isa>>(
        span.size(), scores.vectors - lane / Isa::lanes, (prefetch.count - prefetch.prefetched) / 2,
        [=, &prefetch]<int Rows, int Vectors>(int key, int to_prefetch)
            __attribute__((always_inline)) {
              Bits<Isa> sums[Rows][Vectors];
              REGARD_UNROLL
              for (int index = 0; index < Rows * Vectors; ++index) {
                sums[index / Vectors][index % Vectors] = bits_of<Isa>(
                    load<Isa>(strip + Int8Queries<Isa>::starts + index % Vectors * Isa::lanes));
              }
              sum_in_registers<Isa, ByteDot<Isa>, true>(
                  {a + key * pitch, pitch, 1}, strip + Int8Queries<Isa>::codes, strip_rows<Isa>,
                  steps, LoadVector<Isa>(), sums, prefetch_rows<Isa>(prefetch, to_prefetch, steps));
              REGARD_UNROLL
              for (int index = 0; index < Rows * Vectors; ++index) {
                const int row = key + index / Vectors;
                const int first = index % Vectors * Isa::lanes;
                store<Isa>(to_floats<Isa>(sums[index / Vectors][index % Vectors]) * scales[row] *
                               load<Isa>(strip + first),
                           c + row * strip_rows<Isa> + first);
              }
            });
  });
}

/// Rounds weight · the value's scale, for keys in fours, to codes[four keys][strip_rows]. `steps`
/// gets what a code stands for in each row.
///
/// Rounded one by one, a long flat tail under a strong key would vanish. So a row's running sum is
/// rounded instead, and the codes are its differences. A weight of 0 still gets the code 0.
template <class Isa, int Vectors>
void round_weights(const float* weights, const float* scales, KeySpan keys, float* codes,
                   float* steps) {
  const auto term = [=](int key, int v) __attribute__((always_inline)) {
    return load<Isa>(weights + key * strip_rows<Isa> + v * Isa::lanes) * scales[key];
  };
  Vec<Isa> factors[Vectors];
  REGARD_UNROLL
  for (Vec<Isa>& largest : factors) largest = Isa::broadcast(least_weight);
  for (int key = keys.begin; key < keys.end; key += 4) {
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      factors[v] = Isa::max(factors[v], Isa::max(Isa::max(term(key, v), term(key + 1, v)),
                                                 Isa::max(term(key + 2, v), term(key + 3, v))));
    }
  }
  Vec<Isa> totals[Vectors] = {};
  Bits<Isa> rounded[Vectors];
  REGARD_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    factors[v] = ByteDot<Isa>::largest_weight / factors[v];
    rounded[v] = bits_of<Isa>(Isa::broadcast(rounding_shifter));
  }
  for (int key = keys.begin; key < keys.end; key += 4) {
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Bits<Isa> word{};
      REGARD_UNROLL
      for (int i = 0; i < 4; ++i) {
        totals[v] = Isa::fma(term(key + i, v), factors[v], totals[v]);
        const Bits<Isa> next = bits_of<Isa>(totals[v] + rounding_shifter);
        word |= (next - rounded[v]) << 8 * i;
        rounded[v] = next;
      }
      store<Isa>(from_bits<Isa>(word), codes + key / 4 * strip_rows<Isa> + v * Isa::lanes);
    }
  }
  REGARD_UNROLL
  for (int v = 0; v < Vectors; ++v) {  // The codes then add up to exactly what the terms do.
    const Vec<Isa> count =
        Isa::max(from_bits<Isa>(rounded[v]) - rounding_shifter, Isa::broadcast(1));
    store<Isa>(totals[v] / count / factors[v], steps + v * Isa::lanes);
  }
}

template <class Isa>
void accumulate_int8(const ScoreTile<float>& weights, const KeyPanel& values, const float* rescale,
                     float* out, PrefetchQueue& prefetch) {
  using Unit = typename ByteDot<Isa>::Unit;
  const KeySpan keys{weights.keys.begin & ~3, (weights.keys.end + 3) & ~3};
  const auto row = [&](int key) { return weights.data + key * strip_rows<Isa>; };
  std::fill(row(keys.begin), row(weights.keys.begin), 0.0F);
  std::fill(row(weights.keys.end), row(keys.end), 0.0F);
  alignas(cache_line) float codes[tile_keys / 4 * strip_rows<Isa>];
  alignas(cache_line) float steps[strip_rows<Isa>];
  const float* scales = units_of<float>(values.data);
  with_constant<Isa::strip_vectors>(weights.vectors, [&]<int Vectors>() {
    round_weights<Isa, Vectors>(weights.data, scales, keys, codes, steps);
  });
  multiply_values<Isa, ByteDot<Isa>, int8_accumulators<Isa>>(
      {.data = reinterpret_cast<Unit*>(codes),
       .keys = {keys.begin / 4, keys.end / 4},
       .vectors = weights.vectors,
       .rows = weights.rows,
       .diagonal = weights.diagonal},
      {as_packed(scales + tile_keys), values.pitch, values.width}, rescale, out, prefetch,
      [&steps](Bits<Isa> sum, int row)
          __attribute__((always_inline)) { return to_floats<Isa>(sum) * steps[row]; });
}

}  // namespace regard::cpu
