// Llama.
#include "model/families/llama.h"

#include "base/limits.h"

namespace regard::model {
namespace {

constexpr KnownKeys llama_keys{
    .name = "llama",
    .honoured =
        "hidden_size intermediate_size num_hidden_layers num_attention_heads "
        "num_key_value_heads head_dim hidden_act max_position_embeddings "
        "original_max_position_embeddings rms_norm_eps rope_parameters rope_scaling "
        "rope_theta attention_bias mlp_bias layer_types",
    .harmless =
        "attention_dropout pretraining_tp max_window_layers sliding_window is_decoder "
        "is_llama_config max_sequence_length",
    .refused =
        "use_sliding_window=false partial_rotary_factor=1 rope_interleaved=false "
        "use_mrope=false attention_chunk_size"};

Architecture read_llama(const Settings& config) {
  constexpr LlamaDefaults defaults{.max_length = 2048};
  Architecture model = llama_frame(config, defaults);
  BlockSpec block = llama_block(config, defaults);
  block.attention.bias = block.attention.output_bias = config.flag("attention_bias", false);
  block.feed_forward.bias = config.flag("mlp_bias", false);
  read_rotary(config, common_rotary(config), block.attention, model);
  model.stack = alternating(block, std::nullopt, config, read_layers(config), nullptr);
  read_decoder_head(config, read_class(config, "Llama", "ForCausalLM", model), false, model);
  return model;
}

Json gguf_rotary_scaling(const Settings& metadata, const std::string& prefix) {
  const std::string type = metadata.text(prefix + "scaling.type", "linear");
  if (type == "none") return nullptr;
  if (type != "linear" && type != "yarn")
    metadata.refuse_value(prefix + "scaling.type", "none, linear or yarn");
  const std::string key =
      prefix + (metadata.has(prefix + "scaling.factor") ? "scaling.factor" : "scale_linear");
  const double factor = metadata.number(key, 0);
  if (factor == 0) return nullptr;
  if (factor < 1e-6) metadata.refuse_value(key, "at least 1e-6");
  Json scaling{{"rope_type", type}, {"factor", factor}};
  for (const auto& [theirs, ours] :
       {std::pair("original_context_length", "original_max_position_embeddings"),
        {"yarn_beta_fast", "beta_fast"},
        {"yarn_beta_slow", "beta_slow"}}) {
    if (metadata.has(prefix + "scaling." + theirs))
      scaling[ours] = metadata.number(prefix + "scaling." + theirs);
  }
  return scaling;
}

}  // namespace

BlockSpec llama_block(const Settings& config, const LlamaDefaults& defaults) {
  const int64_t width = read_size(config, "hidden_size");
  const int64_t heads = read_size(config, "num_attention_heads", defaults.heads);
  const std::string kv_heads = "num_key_value_heads";
  return {.attention = {.width = width,
                        .heads = heads,
                        .kv_heads = read_size(
                            config, kv_heads,
                            config.is_null(kv_heads) ? heads : defaults.kv_heads.value_or(heads)),
                        .head_dim = config.integer("head_dim", 1, max_head_dim,
                                                   defaults.head_dim.value_or(width / heads)),
                        .causal = true,
                        .bias = false,
                        .output_bias = false},
          .feed_forward = {.hidden = read_size(config, "intermediate_size"),
                           .activation = read_activation(config, defaults.activation_key,
                                                         defaults.activation),
                           .gated = true,
                           .bias = false},
          .norm = {.kind = NormKind::rms, .epsilon = config.number("rms_norm_eps", 1e-6)}};
}

Architecture llama_frame(const Settings& config, const LlamaDefaults& defaults) {
  return {
      .embedding = {.vocabulary = read_size(config, "vocab_size", defaults.vocabulary),
                    .width = read_size(config, "hidden_size")},
      .max_length = config.integer("max_position_embeddings", 1, max_length, defaults.max_length),
      .bodies = {"model."},
      .names = {{"embedding.weight", "embed_tokens.weight"},
                {"blocks.#.attention_norm.", "layers.#.input_layernorm."},
                {"blocks.#.attention.query.", "layers.#.self_attn.q_proj."},
                {"blocks.#.attention.key.", "layers.#.self_attn.k_proj."},
                {"blocks.#.attention.value.", "layers.#.self_attn.v_proj."},
                {"blocks.#.attention.output.", "layers.#.self_attn.o_proj."},
                {"blocks.#.attention.query_norm.", "layers.#.self_attn.q_norm."},
                {"blocks.#.attention.key_norm.", "layers.#.self_attn.k_norm."},
                {"blocks.#.feed_forward_norm.", "layers.#.post_attention_layernorm."},
                {"blocks.#.feed_forward.gate.", "layers.#.mlp.gate_proj."},
                {"blocks.#.feed_forward.up.", "layers.#.mlp.up_proj."},
                {"blocks.#.feed_forward.down.", "layers.#.mlp.down_proj."},
                {"norm.", "norm."}}};
}

int64_t read_layers(const Settings& config) {
  return config.integer("num_hidden_layers", 1, most_layers);
}

void complete_like_llama(const Settings& metadata, const std::string& prefix, Json& config) {
  const int64_t heads = config["num_attention_heads"];
  const int64_t head_dim = metadata.integer(prefix + "attention.key_length", 1, max_head_dim,
                                            config["hidden_size"].get<int64_t>() / heads);
  expect_size(metadata, prefix + "attention.value_length", head_dim);
  expect_size(metadata, prefix + "rope.dimension_count", head_dim);
  config.update(
      {{"num_key_value_heads", read_size(metadata, prefix + "attention.head_count_kv", heads)},
       {"head_dim", head_dim},
       {"rms_norm_eps", metadata.number(prefix + "attention.layer_norm_rms_epsilon")},
       {"rope_theta", metadata.number(prefix + "rope.freq_base", 10000)},
       {"rope_scaling", gguf_rotary_scaling(metadata, prefix + "rope.")}});
}

void complete_with_window(const Settings& metadata, const std::string& prefix, Json& config) {
  complete_like_llama(metadata, prefix, config);
  const int64_t window = metadata.integer(prefix + "attention.sliding_window", 0, max_length, 0);
  config["sliding_window"] = window > 0 ? Json(window) : Json();
  config["max_position_embeddings"] = metadata.integer(prefix + "context_length", 1, max_length);
}

constinit const Family llama_family{
    "llama", &llama_keys, read_llama, "Llama", {"llama", complete_like_llama, true}};

}  // namespace regard::model
