// Llama and Qwen2.
#include "base/limits.h"
#include "model/families/family.h"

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

Architecture read_like_llama(const Settings& config, const std::string& stem) {
  const bool qwen = stem == "Qwen2";
  for (const std::string& key : config.members("layer_types")) {
    if (config.text(key) != "full_attention") config.refuse_value(key, "full_attention");
  }
  const int64_t width = read_size(config, "hidden_size");
  const int64_t heads = read_size(config, "num_attention_heads");
  const int64_t head_dim = config.integer("head_dim", 1, max_head_dim, width / heads);
  const int64_t length =
      config.integer("max_position_embeddings", 1, max_length, qwen ? 32768 : 2048);
  const bool biased = !qwen && config.flag("attention_bias", false);
  const BlockSpec block{
      .attention = {.width = width,
                    .heads = heads,
                    .kv_heads = read_size(config, "num_key_value_heads", heads),
                    .head_dim = head_dim,
                    .causal = true,
                    .rotary = read_rotary(config, head_dim, length),
                    .bias = qwen || biased,
                    .output_bias = biased},
      .feed_forward = {.hidden = read_size(config, "intermediate_size"),
                       .activation = read_activation(config, "hidden_act", "silu"),
                       .gated = true,
                       .bias = !qwen && config.flag("mlp_bias", false)},
      .norm = {.kind = NormKind::rms, .epsilon = config.number("rms_norm_eps", 1e-6)}};
  Architecture model{
      .embedding = {.vocabulary = read_size(config, "vocab_size"), .width = width},
      .blocks = repeated(block, config, "num_hidden_layers"),
      .max_length = length,
      .tied = config.flag("tie_word_embeddings", false),
      .body = "model.",
      .names = {{"embedding.weight", "embed_tokens.weight"},
                {"blocks.#.attention_norm.", "layers.#.input_layernorm."},
                {"blocks.#.attention.query.", "layers.#.self_attn.q_proj."},
                {"blocks.#.attention.key.", "layers.#.self_attn.k_proj."},
                {"blocks.#.attention.value.", "layers.#.self_attn.v_proj."},
                {"blocks.#.attention.output.", "layers.#.self_attn.o_proj."},
                {"blocks.#.feed_forward_norm.", "layers.#.post_attention_layernorm."},
                {"blocks.#.feed_forward.gate.", "layers.#.mlp.gate_proj."},
                {"blocks.#.feed_forward.up.", "layers.#.mlp.up_proj."},
                {"blocks.#.feed_forward.down.", "layers.#.mlp.down_proj."},
                {"norm.", "norm."},
                {"head.output.", "lm_head."}}};
  if (read_class(config, stem, "ForCausalLM", model)) model.head = Head::linear;
  return model;
}

Architecture read_llama(const Settings& config) {
  return read_like_llama(config, "Llama");
}

Architecture read_qwen2(const Settings& config) {
  return read_like_llama(config, "Qwen2");
}

}  // namespace

constinit const Family llama_family{"llama", &llama_keys, read_llama};
constinit const Family qwen2_family{"qwen2", &llama_keys, read_qwen2};

}  // namespace regard::model
