#pragma once

#include <string>

#include "regard/model.h"
#include "support/files.h"

namespace regard::test {

/// A small model with random weights, by the stem of its class in Transformers. Encoders are
/// classifiers. It has 61 tokens, and where it has windows, they are of 9 keys. `head_dim` is for
/// decoders.
Model random_model(const std::string& stem, const LoadOptions& options = {}, int head_dim = 16);
void write_random_model(const Folder& folder, const std::string& stem, int head_dim = 16);

}  // namespace regard::test
