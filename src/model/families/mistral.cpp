// Mistral: a Llama with one sliding window in all its layers.
#include "model/families/llama.h"

namespace regard::model {
namespace {

constexpr KnownKeys mistral_keys{
    .name = "mistral",
    .honoured =
        "hidden_size intermediate_size num_hidden_layers num_attention_heads "
        "num_key_value_heads head_dim max_position_embeddings "
        "original_max_position_embeddings rms_norm_eps rope_parameters rope_scaling rope_theta "
        "hidden_act sliding_window",
    .harmless = "attention_dropout is_decoder",
    .refused = "layer_types partial_rotary_factor=1 attention_bias=false mlp_bias=false"};

Architecture read_mistral(const Settings& config) {
  constexpr LlamaDefaults defaults{.kv_heads = 8, .max_length = 131072};
  Architecture model = llama_frame(config, defaults);
  BlockSpec block = llama_block(config, defaults);
  read_rotary(config, common_rotary(config), block.attention, model);
  model.stack =
      repeated(with_sliding_window(block, config).value_or(block), config, "num_hidden_layers");
  read_decoder_head(config, read_class(config, "Mistral", "ForCausalLM", model), false, model);
  return model;
}

}  // namespace

constinit const Family mistral_family{
    "mistral",
    &mistral_keys,
    read_mistral,
    "",
    {"llama", complete_with_window, true, "attention.sliding_window"}};

}  // namespace regard::model
