// ModernBERT: pre-norm and rotary, with window layers between its global ones.
#include "model/families/family.h"
#include "model/families/rotary_settings.h"

namespace regard::model {
namespace {

constexpr KnownKeys modernbert_keys{
    .name = "modernbert",
    .honoured =
        "hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_activation "
        "max_position_embeddings norm_eps norm_bias attention_bias mlp_bias layer_types "
        "global_attn_every_n_layers local_attention sliding_window rope_parameters rope_scaling "
        "global_rope_theta local_rope_theta decoder_bias classifier_pooling classifier_bias "
        "classifier_activation",
    .harmless =
        "initializer_cutoff_factor *_dropout cls_token_id deterministic_flash_attn "
        "sparse_prediction sparse_pred_ignore_index reference_compile repad_logits_with_grad "
        "layer_norm_eps position_embedding_type",
    .refused = "head_dim"};

void read_modernbert_head(const Settings& config, Architecture& model) {
  const bool classifies =
      read_class(config, "ModernBert", "ForMaskedLM", model) == Class::classifier;
  HeadSpec& head = model.head;
  head.dense = read_activation(config, "classifier_activation", "gelu");
  head.dense_bias = config.flag("classifier_bias", false);
  head.norm = true;
  head.bias = classifies || config.flag("decoder_bias", true);
  head.tied = !classifies && config.flag("tie_word_embeddings", true);
  const std::string pooling = config.text("classifier_pooling", "cls");
  if (pooling != "cls" && pooling != "mean")
    config.refuse_value("classifier_pooling", "cls or mean");
  head.pooling = pooling == "cls" ? PoolingMode::first : PoolingMode::mean;
  model.names.push_back({"head.output.", classifies ? "classifier." : "decoder."});
}

Architecture read_modernbert(const Settings& config) {
  const int64_t width = read_size(config, "hidden_size");
  Architecture model{.embedding = {.vocabulary = read_size(config, "vocab_size"), .width = width},
                     .embedding_norm = true,
                     .max_length = read_size(config, "max_position_embeddings", 8192),
                     .bodies = {"model."},
                     .names = {{"embedding.weight", "embeddings.tok_embeddings.weight"},
                               {"embedding_norm.", "embeddings.norm."},
                               {"blocks.#.attention_norm.", "layers.#.attn_norm."},
                               {"blocks.#.attention.query.", "layers.#.attn.Wqkv.", false, 0, 3},
                               {"blocks.#.attention.key.", "layers.#.attn.Wqkv.", false, 1, 3},
                               {"blocks.#.attention.value.", "layers.#.attn.Wqkv.", false, 2, 3},
                               {"blocks.#.attention.output.", "layers.#.attn.Wo."},
                               {"blocks.#.feed_forward_norm.", "layers.#.mlp_norm."},
                               {"blocks.#.feed_forward.gate.", "layers.#.mlp.Wi.", false, 0, 2},
                               {"blocks.#.feed_forward.up.", "layers.#.mlp.Wi.", false, 1, 2},
                               {"blocks.#.feed_forward.down.", "layers.#.mlp.Wo."},
                               {"norm.", "final_norm."},
                               {"head.dense.", "head.dense."},
                               {"head.norm.", "head.norm."}}};
  const bool biased = config.flag("attention_bias", false);
  BlockSpec full{
      .attention = {.width = width,
                    .heads = read_size(config, "num_attention_heads"),
                    .bias = biased,
                    .output_bias = biased},
      .feed_forward = {.hidden = read_size(config, "intermediate_size"),
                       .activation = read_activation(config, "hidden_activation", "gelu"),
                       .gated = true,
                       .bias = config.flag("mlp_bias", false)},
      .norm = {.epsilon = config.number("norm_eps", 1e-5)},
      .norm_bias = config.flag("norm_bias", false)};
  BlockSpec sliding = full;
  const int64_t side =
      read_size(config, "sliding_window", read_size(config, "local_attention", 128) / 2);
  sliding.attention.window = {side, side};
  read_rotary(config, layer_rotary(config, "full_attention", "global_rope_theta", 160000, true),
              full.attention, model);
  read_rotary(config, layer_rotary(config, "sliding_attention", "local_rope_theta", 10000, true),
              sliding.attention, model);
  model.stack =
      alternating(full, sliding, config, config.integer("num_hidden_layers", 1, most_layers),
                  [&](int64_t layer) {
                    return layer % read_size(config, "global_attn_every_n_layers", 3) != 0;
                  });
  model.stack.blocks[0].attention_norm = false;
  read_modernbert_head(config, model);
  return model;
}

}  // namespace

constinit const Family modernbert_family{"modernbert", &modernbert_keys, read_modernbert, ""};

}  // namespace regard::model
