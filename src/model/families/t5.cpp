// T5 and Flan-T5, or the encoder alone.
#include "model/families/family.h"

namespace regard::model {
namespace {

constexpr KnownKeys t5_keys{
    .name = "t5",
    .honoured =
        "d_model d_kv d_ff num_layers num_decoder_layers num_heads hidden_size head_dim "
        "num_attention_heads num_hidden_layers relative_attention_num_buckets "
        "relative_attention_max_distance layer_norm_epsilon feed_forward_proj dense_act_fn "
        "is_gated_act scale_decoder_outputs is_encoder_decoder",
    // Positions are relative, so `n_positions` limits nothing.
    .harmless = "dropout_rate classifier_dropout initializer_factor n_positions",
    .refused = "is_decoder=false"};

constexpr int64_t longest_t5_sequence = int64_t{1} << 20;

BlockSpec t5_block(const Settings& config) {
  const std::string projection = config.text("feed_forward_proj", "relu");
  const bool gated = projection.starts_with("gated-");
  const std::string function =
      projection == "gated-gelu" ? "gelu_new" : projection.substr(gated ? 6 : 0);
  if (!activation_named(function))
    config.refuse_value("feed_forward_proj", "relu, gelu or silu, perhaps after gated-");
  return {.attention = {.width = read_size(config, "hidden_size", "d_model", 512),
                        .heads = read_size(config, "num_attention_heads", "num_heads", 8),
                        .head_dim = read_size(config, "head_dim", "d_kv", 64),
                        .scale = 1,
                        .bias = false,
                        .output_bias = false},
          .feed_forward = {.hidden = read_size(config, "d_ff", 2048),
                           .activation = read_activation(config, "dense_act_fn", function),
                           .gated = config.flag("is_gated_act", gated),
                           .bias = false},
          .norm = {.kind = NormKind::rms, .epsilon = config.number("layer_norm_epsilon", 1e-6)}};
}

/// Of one stack, whose names begin with `ours` and `theirs`.
void name_t5_stack(const std::string& ours, const std::string& theirs, const BlockSpec& block,
                   Architecture& model) {
  const auto add = [&](const std::string& own, const std::string& other) {
    model.names.push_back({ours + own, theirs + other});
  };
  const auto add_attention = [&](const std::string& own, const std::string& place,
                                 const std::string& kind) {
    add(own + "_norm.", place + "layer_norm.");
    for (const std::string part : {"query", "key", "value", "output"})
      add(std::string(own).append(".").append(part).append("."),
          std::string(place).append(kind).append(part, 0, 1).append("."));
  };
  add("norm.", "final_layer_norm.");
  add("relative_bias", "block.0.layer.0.SelfAttention.relative_attention_bias.weight");
  add_attention("blocks.#.attention", "block.#.layer.0.", "SelfAttention.");
  add_attention("blocks.#.cross_attention", "block.#.layer.1.", "EncDecAttention.");
  const std::string last = block.cross_attention ? "block.#.layer.2." : "block.#.layer.1.";
  add("blocks.#.feed_forward_norm.", last + "layer_norm.");
  add("blocks.#.feed_forward.gate.", last + "DenseReluDense.wi_0.");
  add("blocks.#.feed_forward.up.",
      last + (block.feed_forward.gated ? "DenseReluDense.wi_1." : "DenseReluDense.wi."));
  add("blocks.#.feed_forward.down.", last + "DenseReluDense.wo.");
}

Architecture read_t5(const Settings& config) {
  BlockSpec block = t5_block(config);
  const int64_t buckets = config.integer("relative_attention_num_buckets", 4, 1 << 16, 32);
  Architecture model{
      .name = config.text("architectures/0", "T5ForConditionalGeneration"),
      .embedding = {.vocabulary = read_size(config, "vocab_size", 32128),
                    .width = block.attention.width},
      .stack = repeated(block, config,
                        config.has("num_hidden_layers") ? "num_hidden_layers" : "num_layers", 6),
      .max_length = longest_t5_sequence,
      .names = {{"embedding.weight", "shared.weight"},
                {"embedding.weight", "encoder.embed_tokens.weight"},
                {"head.output.", "lm_head."}}};
  model.stack.buckets = {
      buckets, config.integer("relative_attention_max_distance", buckets / 2 + 1, 1 << 16, 128)};
  if (model.name == "T5EncoderModel" || model.name == "T5Model") {
    name_t5_stack("", "encoder.", block, model);
    return model;
  }
  if (model.name != "T5ForConditionalGeneration" && model.name != "T5WithLMHeadModel")
    config.refuse_value("architectures/0", "T5ForConditionalGeneration or T5EncoderModel");
  name_t5_stack("encoder.", "encoder.", block, model);
  model.encoder = model.stack;
  block.attention.causal = block.cross_attention = true;
  name_t5_stack("", "decoder.", block, model);
  model.stack.blocks = repeated(block, config, "num_decoder_layers", model.layers()).blocks;
  const bool scales =
      config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", true));
  model.head = {.task = HeadSpec::Task::next_token,
                .scale = scales ? 1 / std::sqrt(static_cast<float>(block.attention.width)) : 1,
                .tied = true};
  return model;
}

}  // namespace

constinit const Family t5_family{"t5", &t5_keys, read_t5, "T5"};

}  // namespace regard::model
