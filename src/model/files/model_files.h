// Where a model comes from.
#pragma once

#include <memory>

#include "layers/weights.h"
#include "model/families/architecture.h"
#include "model/files/use_settings.h"
#include "regard/executor.h"

namespace regard::model {

/// A folder or a GGUF file. Making one reads and checks all but the weights.
class ModelFiles {
 public:
  ModelFiles() = default;
  ModelFiles(const ModelFiles&) = delete;
  ModelFiles& operator=(const ModelFiles&) = delete;
  virtual ~ModelFiles() = default;

  /// Refuses a tensor that is missing, misshapen or of an unknown type. Returns its format.
  virtual const Format& expect(const std::string& ours, const Dims& shape) = 0;
  /// Allocates and fills the set. Returns a checksum of all that it read.
  virtual std::uint32_t read(layers::WeightSet& set, Executor& executor) = 0;

  Architecture architecture;
  GenerationSettings generation;
  EmbeddingSettings embedding;
};

std::unique_ptr<ModelFiles> open_folder(const Checker& check, const std::filesystem::path& folder);
std::unique_ptr<ModelFiles> open_gguf(const Checker& check, const std::filesystem::path& path);

/// Calls `read(task)` for the tasks from 0 on, which start in the given order, and throws the first
/// one's error if any fails. Each gives a checksum, and the result is the checksum of those.
std::uint32_t read_on_all_threads(Executor& executor, std::span<const int64_t> order,
                                  const std::function<std::uint32_t(int64_t task)>& read);

}  // namespace regard::model
