// GPT-2.
#include "model/families/family.h"

namespace regard::model {
namespace {

constexpr KnownKeys gpt2_keys{
    .name = "gpt2",
    .honoured =
        "n_positions n_embd n_layer n_head n_inner activation_function layer_norm_epsilon "
        "scale_attn_weights hidden_size max_position_embeddings num_attention_heads "
        "num_hidden_layers",
    .harmless =
        "n_ctx resid_pdrop embd_pdrop attn_pdrop summary_type summary_use_proj "
        "summary_activation summary_proj_to_labels summary_first_dropout summary_last_dropout "
        "classifier_dropout hidden_dropout "
        "reorder_and_upcast_attn is_decoder n_special predict_special_tokens",
    .refused = "scale_attn_by_inverse_layer_idx=false"};

Architecture read_gpt2(const Settings& config) {
  const int64_t width = read_size(config, "hidden_size", "n_embd", {});
  const int64_t length = read_size(config, "max_position_embeddings", "n_positions", 1024);
  BlockSpec block{
      .attention = {.width = width,
                    .heads = read_size(config, "num_attention_heads", "n_head", {}),
                    .causal = true},
      .feed_forward = {.hidden = read_size(config, "n_inner", 4 * width),
                       .activation = read_activation(config, "activation_function", "gelu_new")},
      .norm = {.epsilon = config.number("layer_norm_epsilon", 1e-5)}};
  if (!config.flag("scale_attn_weights", true)) block.attention.scale = 1;
  Architecture model{
      .embedding = {.vocabulary = read_size(config, "vocab_size"),
                    .width = width,
                    .positions = Positions::learned,
                    .max_length = length},
      .stack = repeated(block, config,
                        config.has("num_hidden_layers") ? "num_hidden_layers" : "n_layer"),
      .max_length = length,
      .bodies = {"transformer."},
      .names = {{"embedding.weight", "wte.weight"},
                {"embedding.positions", "wpe.weight"},
                {"blocks.#.attention_norm.", "h.#.ln_1."},
                {"blocks.#.attention.query.", "h.#.attn.c_attn.", true, 0, 3},
                {"blocks.#.attention.key.", "h.#.attn.c_attn.", true, 1, 3},
                {"blocks.#.attention.value.", "h.#.attn.c_attn.", true, 2, 3},
                {"blocks.#.attention.output.", "h.#.attn.c_proj.", true},
                {"blocks.#.feed_forward_norm.", "h.#.ln_2."},
                {"blocks.#.feed_forward.up.", "h.#.mlp.c_fc.", true},
                {"blocks.#.feed_forward.down.", "h.#.mlp.c_proj.", true},
                {"norm.", "ln_f."}}};
  read_decoder_head(config, read_class(config, "GPT2", "LMHeadModel", model), true, model);
  return model;
}

void complete_gpt2(const Settings& metadata, const std::string& prefix, Json& config) {
  config["layer_norm_epsilon"] = plain_gguf_epsilon(metadata, prefix, config);
  config["n_inner"] = config["intermediate_size"];
  config.erase("intermediate_size");
}

}  // namespace

constinit const Family gpt2_family{"gpt2", &gpt2_keys, read_gpt2, "GPT2", {"gpt2", complete_gpt2}};

}  // namespace regard::model
