// Weights in safetensors files.
#pragma once

#include <optional>

#include "base/files/safetensors.h"
#include "layers/weights.h"

namespace regard::model {

/// Weights that a tensor holds: all of it, or its outputs from `first` on.
struct Destination {
  const layers::Weights* weights;
  /// In the place of their values.
  std::optional<layers::Weights::Array> array{};
  int64_t first = 0;

  /// Packs or quantises a block of floats, whose corner is (output, input).
  void put(const ConstView& block, int64_t output, int64_t input) const;
};

/// Refuses a tensor of another shape, or of a type that weights cannot have. Returns its type.
DType expect_floats(const SafetensorsReader& file, const std::string& name, const Dims& shape);

/// Reads a tensor a piece at a time. Returns the CRC-32 of its bytes.
std::uint32_t read_tensor(SafetensorsReader& file, const std::string& name, bool transposed,
                          std::span<const Destination> destinations);
/// Writes the next tensor, as float32.
void write_tensor(SafetensorsWriter& file, const layers::Weights& weights,
                  const layers::Weights::Array& array);

}  // namespace regard::model
