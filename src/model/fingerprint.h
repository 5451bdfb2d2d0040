#pragma once

#include <cstdint>
#include <string>

#include "model/families/architecture.h"

namespace regard::model {

/// Stands for all that a cache's contents depend on: the checksum of the files' tensors, the type
/// that they were rounded to, and what their shapes do not show of each block. Saved contexts hold
/// it, so for a model that has run in a release it must never change.
std::string fingerprint_of(const Architecture& model, std::uint32_t tensors, DType rounded_to,
                           const std::string& quantization);

}  // namespace regard::model
