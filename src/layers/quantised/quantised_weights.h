// Filling quantised weights, and reading them back.
#pragma once

#include "cpu/integer_kernels.h"
#include "layers/weights.h"

namespace regard::layers {

const cpu::IntegerProducts& integer_products(const Format& weights);

/// The blocks of the segment that begins with this input.
int blocks_in_segment(const Weights& weights, int64_t input);

/// Quantises a block of any floating type and strides, whose corner is (output, input). It holds
/// whole panels and segments, unless it ends where the weights do.
void quantise(const ConstView& block, const Weights& weights, int64_t output, int64_t input);

/// Copies one output's units as a GGUF file has them.
void interleave(const std::byte* row, const Weights& weights, int64_t output);

/// sum += scale · the weights of one output.
void add_quantised_row(const Weights& weights, int64_t output, float scale, float* sum);

}  // namespace regard::layers
