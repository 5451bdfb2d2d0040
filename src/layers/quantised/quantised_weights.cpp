#include "layers/quantised/quantised_weights.h"

#include "cpu/path.h"

namespace regard::layers {
namespace {

/// Copies at most a panel's segment, whose corner is (row, column) of `block`, to [input][output].
void gather_segment(const ConstView& block, int64_t row, int64_t column, float* panel) {
  constexpr int side = cpu::panel_columns;
  const int64_t rows = std::min<int64_t>(block.shape()[0] - row, side);
  const int64_t columns = std::min<int64_t>(block.shape()[1] - column, segment_elements);
  const int64_t size = size_of(block.dtype());
  const int64_t row_stride = block.strides()[0] * size;
  const int64_t column_stride = block.strides()[1] * size;
  const auto* corner =
      static_cast<const std::byte*>(block.data()) + row * row_stride + column * column_stride;
  if (rows < side || columns < segment_elements) std::fill_n(panel, side * segment_elements, 0.0F);

  const cpu::Target& base = cpu::active_path().base();
  const auto load = [&](const std::byte* from, int64_t count, int64_t stride, float* to) {
    base.kernels->load_row(from, {block.dtype(), static_cast<int>(count), stride}, to);
  };
  if (rows < side || column_stride != size) {
    for (int64_t i = 0; i < columns; ++i)
      load(corner + i * column_stride, rows, row_stride, panel + i * side);
    return;
  }
  alignas(cpu::cache_line) float lines[side][segment_elements];
  for (int i = 0; i < side; ++i) {
    std::fill(lines[i] + columns, lines[i] + round_up(columns, side), 0.0F);
    load(corner + i * row_stride, columns, size, lines[i]);
  }
  for (int64_t i = 0; i < columns; i += side) {
    base.layers->transpose(lines[0] + i, segment_elements, panel + i * side, side);
  }
}

/// A file has the fifth bit of input i in bit i. The kernels want it in the byte of its nibble.
std::uint32_t bits_by_byte(std::uint32_t bits) {
  std::uint32_t word = 0;
  for (int step = 0; step < 8; ++step)
    word |= ((bits >> 4 * step & 15) * 0x00204081 & 0x01010101) << step;
  return word;
}

}  // namespace

const cpu::IntegerProducts& integer_products(const Format& weights) {
  return cpu::active_path().find<cpu::IntegerProducts>(formats::int8, weights).product;
}

int blocks_in_segment(const Weights& weights, int64_t input) {
  const int64_t padded = round_up(weights.inputs(), weights.format().unit_elements);
  return static_cast<int>(std::min<int64_t>(padded - input, segment_elements)) /
         cpu::block_elements;
}

void quantise(const ConstView& block, const Weights& weights, int64_t output, int64_t input) {
  const auto kernel = integer_products(weights.format()).quantise_weights;
  alignas(cpu::cache_line) float panel[segment_elements * cpu::panel_columns];
  for (int64_t row = 0; row < block.shape()[0]; row += cpu::panel_columns) {
    for (int64_t column = 0; column < block.shape()[1]; column += segment_elements) {
      gather_segment(block, row, column, panel);
      kernel(panel, blocks_in_segment(weights, input + column),
             weights.segment(input + column, output + row));
    }
  }
}

void interleave(const std::byte* row, const Weights& weights, int64_t output) {
  using namespace formats;
  const Format& format = weights.format();
  // The 16-bit fields of a unit come first, except in Q6_K.
  const int halves = format.unit_bytes % 4 == 0 ? 4 : 2;
  const int first_half = format == q6_k ? format.unit_bytes - halves : 0;
  const int first_word = format == q6_k ? 0 : halves;
  const bool has_fifth_bits = format == q5_0 || format == q5_1;
  const std::uint32_t flip = format == q8_0 ? 0x80808080 : 0;
  const int64_t lane = output % cpu::panel_columns;
  std::byte* unit = weights.segment(0, output);
  for (const std::byte* end = row + format.bytes(weights.inputs()); row < end;
       row += format.unit_bytes, unit += format.unit_bytes * cpu::panel_columns) {
    for (int at = first_half; at < first_half + halves; at += 2) {
      write(unit + at * cpu::panel_columns + lane * 2, read<std::uint16_t>(row + at));
    }
    for (int at = first_word; at < first_word + format.unit_bytes - halves; at += 4) {
      const auto word = read<std::uint32_t>(row + at);
      write(unit + at * cpu::panel_columns + lane * 4,
            has_fifth_bits && at == first_word ? bits_by_byte(word) : word ^ flip);
    }
  }
}

void add_quantised_row(const Weights& weights, int64_t output, float scale, float* sum) {
  const auto read_output = integer_products(weights.format()).read_output;
  for (int64_t input = 0; input < weights.inputs(); input += segment_elements) {
    float values[segment_elements];
    read_output(weights.segment(input, output), static_cast<int>(output % cpu::panel_columns),
                blocks_in_segment(weights, input), values);
    const int64_t count = std::min<int64_t>(weights.inputs() - input, segment_elements);
    for (int64_t i = 0; i < count; ++i) sum[input + i] += scale * values[i];
  }
}

}  // namespace regard::layers
