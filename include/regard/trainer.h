// Trains a small decoder from scratch. Link regard::model. docs/models.md describes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "regard/training.h"

namespace regard {

/// A Llama with tied embeddings. Set these by name: later releases may add fields between them.
struct TrainerOptions {
  std::int64_t vocabulary = 0;
  std::int64_t width = 128;
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  /// The defaults are `heads`, and three times the width.
  std::optional<std::int64_t> kv_heads{};
  std::optional<std::int64_t> hidden{};
  /// The most tokens in a sequence.
  std::int64_t max_length = 256;
  /// Seeds the initial weights.
  std::uint64_t seed = 0;
  AdamWOptions optimiser{.beta2 = 0.95, .weight_decay = 0.1, .max_norm = 1};
  /// UTF-8 text of your own, kept in checkpoints.
  std::map<std::string, std::string> metadata{};
};

/// On one instruction set, the same batches give the same bits, whatever the threads and wherever
/// the run was saved and loaded. A trainer that has been moved from may only be assigned to or
/// destroyed. A null `executor` stands for `default_executor()`.
class REGARD_API Trainer {
 public:
  explicit Trainer(const TrainerOptions& options);
  Trainer(Trainer&& other) noexcept;
  Trainer& operator=(Trainer&& other) noexcept;
  ~Trainer();

  /// With the defaults filled in.
  const TrainerOptions& options() const;
  std::int64_t steps() const;

  /// The mean loss of predicting each token from those before it, for integers (B, L + 1).
  double loss(const ConstView& batch, Executor* executor = nullptr) const;
  /// Returns that loss, and then takes a step against it. Throws std::invalid_argument, and changes
  /// nothing, if the gradient is not finite.
  double step(const ConstView& batch, double learning_rate, Executor* executor = nullptr);

  /// A checkpoint is one file with all that a run needs to go on. `save` replaces it in one step.
  void save(const std::filesystem::path& path) const;
  /// Throws std::invalid_argument for a file that is cut, altered, foreign or too new.
  static Trainer load(const std::filesystem::path& path);

  /// Writes config.json and model.safetensors, which `Model` and Transformers load, into a folder
  /// that exists.
  void save_model(const std::filesystem::path& folder) const;

 private:
  struct REGARD_PRIVATE State;
  explicit Trainer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace regard
