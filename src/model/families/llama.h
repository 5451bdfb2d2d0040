// What the decoders that descend from Llama have in common.
#pragma once

#include "model/families/family.h"
#include "model/families/rotary_settings.h"

namespace regard::model {

/// What a family's config.json may leave out.
struct LlamaDefaults {
  std::optional<int64_t> heads{}, kv_heads{}, head_dim{}, vocabulary{};
  int64_t max_length;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
};

/// Without biases, and without its rotary positions.
BlockSpec llama_block(const Settings& config, const LlamaDefaults& defaults);
/// Without its blocks and its head.
Architecture llama_frame(const Settings& config, const LlamaDefaults& defaults);
int64_t read_layers(const Settings& config);

/// For a GGUF file: the heads, the norms and the rotary positions.
void complete_like_llama(const Settings& metadata, const std::string& prefix, Json& config);
/// The same, and its sliding window.
void complete_with_window(const Settings& metadata, const std::string& prefix, Json& config);

}  // namespace regard::model
