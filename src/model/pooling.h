// From the states of a text's tokens to one embedding.
#pragma once

#include <filesystem>

#include "base/errors.h"
#include "layers/matrix.h"
#include "model/files/known_keys.h"

namespace regard::model {

struct Pooling {
  enum class Mode : std::uint8_t { first, max, mean, mean_by_root, weighted_mean, last } mode;
  bool normalises = false;

  /// As the folder's sentence-transformers files say. Without them it is what that library does:
  /// the last token if the class is a `...ForCausalLM`, and otherwise the mean.
  static Pooling read(const Checker& check, const std::filesystem::path& folder,
                      bool last_by_default, Warnings& warnings);

  /// There is at least one token.
  void pool(const layers::ConstMatrix& states, float* out) const;
};

}  // namespace regard::model
