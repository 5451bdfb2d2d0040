// Weights in safetensors files.
#pragma once

#include <deque>

#include "base/files/safetensors.h"
#include "layers/weights.h"
#include "model/families/architecture.h"
#include "regard/executor.h"

namespace regard::model {

/// Weights that a tensor holds: all of it, or its outputs from `first` on.
struct Destination {
  const layers::Weights* weights;
  layers::Weights::Array array;
  int64_t first = 0;
};

/// Reads a tensor a piece at a time. Returns the CRC-32 of its bytes.
std::uint32_t read_tensor(SafetensorsReader& file, const std::string& name, bool transposed,
                          std::span<const Destination> destinations);
/// Writes the next tensor, as float32.
void write_tensor(SafetensorsWriter& file, const layers::Weights& weights,
                  const layers::Weights::Array& array);

/// The weights of a Hugging Face folder, sharded or not. Tensors that no layer takes are ignored.
class WeightFiles {
 public:
  WeightFiles(const Checker& check, const std::filesystem::path& folder,
              const Architecture& architecture);

  bool has(const std::string& ours) const { return find(ours).file != nullptr; }
  /// Refuses a tensor that is missing, misshapen or not floating. Returns its type.
  DType expect(const std::string& ours, const Dims& shape) const;
  /// Allocates and fills the set. Returns a checksum of all that it read.
  std::uint32_t read(layers::WeightSet& set, Executor& executor) const;

 private:
  struct Source {
    SafetensorsReader* file = nullptr;  // Null if no file has the tensor.
    std::string name{};
    Naming naming{};
  };

  Source find(const std::string& ours) const;

  Checker check_;
  std::filesystem::path folder_;
  const Architecture& architecture_;
  mutable std::deque<SafetensorsReader> files_;  // A read moves a tensor's cursor.
};

}  // namespace regard::model
