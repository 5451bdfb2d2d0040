// Gathers one ISA's integer products into rows of the product table.
#pragma once

#include "cpu/integers/bounded_activations.h"
#include "cpu/integers/gguf_weights.h"
#include "cpu/integers/multiply.h"
#include "cpu/integers/rotated_weights.h"

namespace regard::cpu {

template <class Isa, class Stored>
void read_output(const std::byte* data, int output, int blocks, float* to) {
  constexpr Codes codes = Stored::codes;
  const int lane = output % Isa::lanes;
  const Fields<Isa> segment{data, output - lane};
  for (int number = 0; number < blocks; ++number) {
    const Stored block{segment, number};
    std::uint8_t bytes[block_elements];
    REGARD_UNROLL
    for (int i = 0; i < block_steps; ++i) {
      const std::uint32_t word = block.step(i)[lane];
      std::memcpy(bytes + 4 * i, &word, sizeof word);
    }
    for (int half = 0; half < 2; ++half) {
      float scale = 0;
      float offset = 0;
      if constexpr (codes.scaling == Scaling::segment) {
        scale = segment.floats(0)[lane];
      } else {
        scale = block.scale(half)[lane];
      }
      if constexpr (codes.scaling == Scaling::affine) offset = block.offset()[lane];
      for (int i = half * block_elements / 2; i < (half + 1) * block_elements / 2; ++i) {
        to[number * block_elements + i] =
            static_cast<float>(bytes[i] - codes.zero) * scale + offset;
      }
    }
  }
  if constexpr (codes.scaling == Scaling::segment) {
    for (float* first = to; first < to + blocks * block_elements; first += rotation_elements) {
      Vec<Isa> values[rotation_elements / Isa::lanes];
      rotate_channels<Isa, true>(first, values);
      std::memcpy(first, values, sizeof values);
    }
  }
}

template <class Isa, class Block>
using QuantiserFor =
    std::conditional_t<Block::dot == Dot::bounded, BoundedQuantiser<Isa, Block::scaling>,
                       ActivationQuantiser<Isa, Block::scaling, Block::zero>>;

/// `Isa` has three sizes added: `integer_rows` and `integer_vectors` for the block of sums with
/// many rows, and `few_vectors` for that with few.
template <class Isa, class Few, class Many = Few, class Read = Few>
consteval IntegerProducts make_integer_products() noexcept {
  using Narrow = AsStored<Isa, Few>;
  using Source = AsStored<Isa, Many>;
  using Wide = Widened<Isa, Source::scaling, Source::dot>;
  constexpr bool lies_wide = std::is_base_of_v<RotatedInt8<Isa>, Many> && !Source::centred;
  IntegerProducts products{
      .few = {.quantise = QuantiserFor<Isa, Narrow>::quantise,
              .widen = nullptr,
              .multiply = multiply_integers<Isa, Narrow, 2, Isa::few_vectors>,
              .row_step = 1},
      .many = {.quantise = QuantiserFor<Isa, Source>::quantise,
               .widen = lies_wide ? nullptr : widen_segment<Isa, Source>,
               .multiply = multiply_integers<Isa, Wide, Isa::integer_rows, Isa::integer_vectors>,
               .row_step = Isa::integer_rows / 2},
      .few_rows = 4,
      .read_output = read_output<Isa, Read>,
      .quantise_weights = nullptr};
  if constexpr (requires { Few::quantise; }) products.quantise_weights = Few::quantise;
  return products;
}

template <class Isa, class... Forms>
constexpr IntegerProducts integer_products = make_integer_products<Isa, Forms...>();

template <class Isa, class Stored, class... Others>
consteval ProductRow integer_row() noexcept {
  return {&formats::int8, &Stored::format, &integer_products<Isa, Stored, Others...>};
}

/// The rows for all quantised formats, after those of `before`.
template <class Isa, std::size_t Count = 0>
consteval auto with_integer_rows(const std::array<ProductRow, Count>& before = {}) noexcept {
  // Without a dot instruction, 8-bit codes multiply more slowly, and take other activations.
  using ManyInt4 =
      std::conditional_t<dot_for<Isa>(15) == Dot::four_bits, RotatedInt4<Isa>, Int4AsInt8<Isa>>;
  const std::array own{integer_row<Isa, RotatedInt8<Isa>>(),
                       integer_row<Isa, RotatedInt4<Isa>, ManyInt4, Int4AsInt8<Isa>>(),
                       integer_row<Isa, OutputInt8<Isa>>(),
                       integer_row<Isa, Q80<Isa>>(),
                       integer_row<Isa, Q40<Isa>>(),
                       integer_row<Isa, Q41<Isa>>(),
                       integer_row<Isa, Q50<Isa>>(),
                       integer_row<Isa, Q51<Isa>>(),
                       integer_row<Isa, Iq4Nl<Isa>>(),
                       integer_row<Isa, Q4K<Isa>>(),
                       integer_row<Isa, Q5K<Isa>>(),
                       integer_row<Isa, Q6K<Isa>>()};
  std::array<ProductRow, Count + std::tuple_size_v<decltype(own)>> rows{};
  std::ranges::copy(own, std::ranges::copy(before, rows.begin()).out);
  return rows;
}

/// Runs the product of bytes, with its addition, on registers alone, and returns the operations
/// done.
template <class Isa>
double exercise_integers(int64_t rounds) {
  constexpr bool matrices = requires { Isa::dot_matrices; };
  // Enough sums that no instruction waits for the last one's result.
  constexpr int count = std::max(Isa::integer_rows * Isa::integer_vectors, 14);
  volatile std::uint32_t opaque = 1;
  const Bits<Isa> weights = Bits<Isa>{} + opaque;
  Bits<Isa> sums[count];
  REGARD_UNROLL
  for (Bits<Isa>& sum : sums) sum = Bits<Isa>{} + opaque;
  for (int64_t round = 0; round < rounds; ++round) {
    REGARD_UNROLL
    for (Bits<Isa>& sum : sums) {
      if constexpr (matrices) {
        sum = Isa::dot_matrices(sum, weights, sum);
      } else {
        sum = DotBlock<Isa, dot_for<Isa>(255), 1, 1>::apply(sum, weights, sum);
      }
    }
  }
  REGARD_UNROLL
  for (const Bits<Isa>& sum : sums) opaque = opaque + sum[0];
  return (matrices ? 16.0 : 8.0) * Isa::lanes * count * static_cast<double>(rounds);
}

/// A target that adds only integer products.
template <class Isa>
consteval Target make_integer_target(std::string_view name, CpuFeatures needs,
                                     std::span<const ProductRow> products) noexcept {
  return {.name = name,
          .needs = needs,
          .products = products,
          .probes = {.multiply_integers = exercise_integers<Isa>}};
}

}  // namespace regard::cpu
