// Which tokens of a quantised model attend under `Precision::int8`.
#pragma once

#include <algorithm>

#include "model/families/architecture.h"
#include "regard/model.h"

namespace regard::model {

/// So many tokens of a prompt always attend exactly: attention is a small part of their work.
///
/// A bias on the keys, or a norm with weights of its own, can give them an offset that is hundreds
/// of times what tells them apart. Rounding would then lose that, so such a model stays exact.
inline int64_t exact_tokens_of(const Architecture& architecture, const ModelInfo& info) {
  const auto has_plain_keys = [](const BlockSpec& block) {
    return !block.attention.bias && !block.head_norms;
  };
  const bool suits = info.generates && !info.has_encoder && !info.quantization.empty() &&
                     std::ranges::all_of(architecture.stack.blocks, has_plain_keys);
  return suits ? 1024 : INT64_MAX;
}

}  // namespace regard::model
