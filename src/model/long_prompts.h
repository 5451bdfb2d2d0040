// Which tokens of a quantised model attend under `Precision::int8`.
#pragma once

#include <algorithm>
#include <vector>

#include "layers/batch.h"
#include "regard/model.h"

namespace regard::model {

/// So many tokens of a prompt always attend exactly. Attention is a small part of their work.
inline int64_t exact_tokens(const ModelInfo& info) {
  return info.quantization.empty() ? INT64_MAX : 1024;
}

/// For texts that are read whole, with no cache: all the tokens of the long ones.
inline std::vector<layers::TokenRange> rounded_texts(const ModelInfo& info,
                                                     layers::Integers offsets) {
  std::vector<layers::TokenRange> rounded;
  for (std::size_t text = 1; text < offsets.size(); ++text) {
    const int64_t length = offsets[text] - offsets[text - 1];
    rounded.push_back({0, length > exact_tokens(info) ? length : 0});
  }
  return rounded;
}

}  // namespace regard::model
