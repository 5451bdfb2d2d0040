// The boundary between the algorithms, which are compiled once, and the vector kernels, which are
// compiled for each instruction set.
#pragma once

#include <span>
#include <string_view>
#include <variant>

#include "base/format.h"
#include "base/os/system.h"
#include "cpu/integer_kernels.h"
#include "cpu/layer_kernels.h"
#include "cpu/tile_kernels.h"

namespace regard::cpu {

/// A row of the product table: queries and keys, or a linear layer's inputs and weights.
struct ProductRow {
  const Format* left;
  const Format* right;
  std::variant<const TileProducts<float>*, const TileProducts<double>*, const PanelProducts*,
               const IntegerProducts*, const Int8Kernels<float>*>
      product;
};

/// For a target on which attention in int8 would be no faster.
inline constexpr Int8Kernels<float> no_int8_kernels{};
inline constexpr ProductRow no_int8_attention{&formats::int8, &formats::int8, &no_int8_kernels};

/// Loops that run at the hardware's limits, for the benchmark to compare the kernels with.
struct Probes {
  /// Runs the products' instruction on registers alone, and returns the operations done.
  double (*multiply)(int64_t rounds) = nullptr;
  double (*multiply_integers)(int64_t rounds) = nullptr;
  double (*multiply_float64)(int64_t rounds) = nullptr;
  /// Reads `count` values, a multiple of 256, as fast as memory gives them. Returns their sum.
  float (*read_through)(const float* values, int64_t count) = nullptr;
};

/// What one file in targets/ compiles. One that only adds products has no kernels, and needs the
/// features of the target whose strips it shares.
struct Target {
  std::string_view name;
  CpuFeatures needs;
  const Kernels<float>* kernels = nullptr;
  const LayerKernels* layers = nullptr;
  std::span<const ProductRow> products;
  Probes probes;
};

extern const Target scalar_target;
extern const Target avx2_target;
extern const Target avx_vnni_target;
extern const Target avx512_target;
extern const Target avx512_vnni_target;
extern const Target avx512_bf16_target;
extern const Target neon_target;
extern const Target neon_dot_target;
extern const Target neon_i8mm_target;

/// float64 has the portable path only.
extern const Kernels<double> float64_kernels;

}  // namespace regard::cpu
