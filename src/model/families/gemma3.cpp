// Gemma 3. Of a model that also sees images, the text's part runs.
#include "model/families/llama.h"

namespace regard::model {
namespace {

constexpr KnownKeys gemma3_keys{
    .name = "gemma3",
    .honoured =
        "hidden_size intermediate_size num_hidden_layers num_attention_heads "
        "num_key_value_heads head_dim max_position_embeddings "
        "original_max_position_embeddings rms_norm_eps rope_parameters rope_scaling rope_theta "
        "rope_local_base_freq hidden_activation attention_bias query_pre_attn_scalar layer_types "
        "sliding_window sliding_window_pattern text_config",
    .harmless =
        "attention_dropout is_decoder _sliding_window_pattern vision_config mm_tokens_per_image "
        "*_token_index boi_token_id eoi_token_id image_token_id",
    .refused =
        "final_logit_softcapping attn_logit_softcapping use_bidirectional_attention=false "
        "partial_rotary_factor=1"};

/// Without its head.
Architecture read_gemma3_body(const Settings& config) {
  constexpr LlamaDefaults defaults{
      8, 4, 256, 262208, 131072, "hidden_activation", "gelu_pytorch_tanh"};
  Architecture model = llama_frame(config, defaults);
  model.embedding.scale = std::sqrt(model.embedding.width);
  model.norms_add_one = true;
  std::ranges::find(model.names, "blocks.#.feed_forward_norm.", &Naming::ours)->theirs =
      "layers.#.pre_feedforward_layernorm.";
  model.names.push_back({"blocks.#.attention_output_norm.", "layers.#.post_attention_layernorm."});
  model.names.push_back(
      {"blocks.#.feed_forward_output_norm.", "layers.#.post_feedforward_layernorm."});

  BlockSpec full = llama_block(config, defaults);
  full.attention.bias = full.attention.output_bias = config.flag("attention_bias", false);
  full.attention.scale = 1 / std::sqrt(config.number("query_pre_attn_scalar", 256));
  full.head_norms = full.output_norms = true;
  std::optional<BlockSpec> sliding = with_sliding_window(full, config);
  read_rotary(config, layer_rotary(config, "full_attention", "rope_theta", 1e6, true),
              full.attention, model);
  if (sliding)
    read_rotary(config,
                layer_rotary(config, "sliding_attention", "rope_local_base_freq", 1e4, false),
                sliding->attention, model);
  model.stack = alternating(full, sliding, config, read_layers(config), [&](int64_t layer) {
    return (layer + 1) % read_size(config, "sliding_window_pattern", 6) != 0;
  });
  return model;
}

Architecture read_gemma3_text(const Settings& config) {
  Architecture model = read_gemma3_body(config);
  read_decoder_head(config, read_class(config, "Gemma3", "ForCausalLM", model), true, model);
  return model;
}

Architecture read_gemma3(const Settings& config) {
  const Settings text = config.within("text_config");
  refuse_keys(text, config_keys);
  refuse_keys(text, gemma3_keys);
  Architecture model = read_gemma3_body(text);
  warn_of_keys(text, {&config_keys, &gemma3_keys, &generation_keys}, model.warnings);
  model.bodies = {"language_model.model.", "model.language_model.", "language_model."};
  read_decoder_head(config, read_class(config, "Gemma3", "ForConditionalGeneration", model), true,
                    model);
  return model;
}

void complete_gemma3(const Settings& metadata, const std::string& prefix, Json& config) {
  complete_with_window(metadata, prefix, config);
  config["rope_local_base_freq"] = metadata.number(prefix + "rope.freq_base_swa", 1e4);
  config["sliding_window_pattern"] =
      read_size(metadata, prefix + "attention.sliding_window_pattern", 6);
  // The files leave the scale out. Only the largest model's differs from its head size.
  const int64_t even_share =
      config["hidden_size"].get<int64_t>() / config["num_attention_heads"].get<int64_t>();
  config["query_pre_attn_scalar"] =
      config["num_hidden_layers"] == 62 ? Json(even_share) : config["head_dim"];
}

}  // namespace

constinit const Family gemma3_text_family{
    "gemma3_text", &gemma3_keys, read_gemma3_text, "Gemma", {"gemma3", complete_gemma3}};
constinit const Family gemma3_family{"gemma3", &gemma3_keys, read_gemma3, "Gemma"};

}  // namespace regard::model
