// Qwen2, which has biases, and Qwen3, which has norms on its queries and keys in their place.
#include "model/families/llama.h"

namespace regard::model {
namespace {

constexpr KnownKeys qwen_keys{
    .name = "qwen",
    .honoured =
        "hidden_size intermediate_size num_hidden_layers num_attention_heads "
        "num_key_value_heads head_dim max_position_embeddings "
        "original_max_position_embeddings rms_norm_eps rope_parameters rope_scaling rope_theta "
        "hidden_act attention_bias layer_types use_sliding_window sliding_window max_window_layers",
    .harmless =
        "attention_dropout is_decoder mlp_bias pretraining_tp is_llama_config max_sequence_length",
    .refused =
        "partial_rotary_factor=1 rope_interleaved=false use_mrope=false attention_chunk_size"};

Architecture read_like_qwen(const Settings& config, const std::string& stem,
                            const LlamaDefaults& defaults, BlockSpec block) {
  Architecture model = llama_frame(config, defaults);
  read_rotary(config, common_rotary(config), block.attention, model);
  const auto sliding =
      config.flag("use_sliding_window", false) ? with_sliding_window(block, config) : std::nullopt;
  model.stack = alternating(block, sliding, config, read_layers(config), [&](int64_t layer) {
    return layer >= config.integer("max_window_layers", 0, INT32_MAX, 28);
  });
  read_decoder_head(config, read_class(config, stem, "ForCausalLM", model), false, model);
  return model;
}

Architecture read_qwen2(const Settings& config) {
  constexpr LlamaDefaults defaults{.max_length = 32768};
  BlockSpec block = llama_block(config, defaults);
  block.attention.bias = true;
  return read_like_qwen(config, "Qwen2", defaults, block);
}

Architecture read_qwen3(const Settings& config) {
  constexpr LlamaDefaults defaults{.kv_heads = 32, .head_dim = 128, .max_length = 32768};
  BlockSpec block = llama_block(config, defaults);
  block.attention.bias = block.attention.output_bias = config.flag("attention_bias", false);
  block.head_norms = true;
  return read_like_qwen(config, "Qwen3", defaults, block);
}

}  // namespace

constinit const Family qwen2_family{
    "qwen2", &qwen_keys, read_qwen2, "Qwen2", {"qwen2", complete_like_llama}};
constinit const Family qwen3_family{
    "qwen3", &qwen_keys, read_qwen3, "Qwen2", {"qwen3", complete_like_llama}};

}  // namespace regard::model
