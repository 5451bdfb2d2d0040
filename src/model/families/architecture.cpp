#include "model/families/architecture.h"

#include <numbers>

#include "base/limits.h"
#include "layers/modules/residual_block.h"

namespace regard::model {
namespace {

int64_t size(const Settings& config, const std::string& key, std::optional<int64_t> absent = {}) {
  return config.integer(key, 1, layers::max_width, absent);
}

void require_flag(const Settings& config, const std::string& key, bool supported) {
  if (config.flag(key, supported) != supported)
    config.refuse_value(key, supported ? "true" : "false");
}

void require_text(const Settings& config, const std::string& key, const std::string& supported) {
  if (config.text(key, supported) != supported) config.refuse_value(key, supported);
}

Activation activation(const Settings& config, const std::string& key, const std::string& absent) {
  const std::string name = config.text(key, absent);
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return Activation::gelu_tanh;
  }
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "relu") return Activation::relu;
  config.refuse_value(key, "gelu, gelu_new, gelu_pytorch_tanh, gelu_fast, silu, swish or relu");
}

/// Notes the configuration's class, and returns whether it has a language model's head.
bool read_class(const Settings& config, const std::string& stem, const std::string& language_model,
                Architecture& model) {
  const std::string key = "architectures/0";
  const bool causal = model.block.attention.causal;
  model.name = config.text(key, stem + (causal ? language_model : "Model"));
  if (model.name == stem + language_model || model.name == stem + "ForPreTraining") return true;
  for (const char* task :
       {"Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"}) {
    if (model.name == stem + task) return false;
  }
  config.refuse_value(key, stem + language_model + " or " + stem + "Model");
}

Architecture gpt2(const Settings& config) {
  require_flag(config, "scale_attn_by_inverse_layer_idx", false);
  const int64_t width = size(config, "n_embd");
  const int64_t length = size(config, "n_positions", 1024);
  Architecture model{
      .embedding = {.vocabulary = size(config, "vocab_size"),
                    .width = width,
                    .positions = Positions::learned,
                    .max_length = length},
      .block = {.attention = {.width = width, .heads = size(config, "n_head"), .causal = true},
                .feed_forward = {.hidden = size(config, "n_inner", 4 * width),
                                 .activation =
                                     activation(config, "activation_function", "gelu_new")},
                .norm = {.epsilon = config.number("layer_norm_epsilon", 1e-5)}},
      .layers = config.integer("n_layer", 1, most_layers),
      .max_length = length,
      .tied = config.flag("tie_word_embeddings", true),
      .body = "transformer.",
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
                {"norm.", "ln_f."},
                {"head.output.", "lm_head."}}};
  if (!config.flag("scale_attn_weights", true)) model.block.attention.scale = 1;
  if (read_class(config, "GPT2", "LMHeadModel", model)) model.head = Head::linear;
  return model;
}

Architecture bert(const Settings& config, const std::string& stem) {
  require_flag(config, "is_decoder", false);
  require_text(config, "position_embedding_type", "absolute");
  const int64_t width = size(config, "hidden_size");
  const int64_t length = size(config, "max_position_embeddings", 512);
  Architecture model{
      .embedding = {.vocabulary = size(config, "vocab_size"),
                    .width = width,
                    .positions = Positions::learned,
                    .max_length = length},
      .token_types = size(config, "type_vocab_size", 2),
      .block = {.attention = {.width = width, .heads = size(config, "num_attention_heads")},
                .feed_forward = {.hidden = size(config, "intermediate_size"),
                                 .activation = activation(config, "hidden_act", "gelu")},
                .norm = {.epsilon = config.number("layer_norm_eps", 1e-12)},
                .pre_norm = false},
      .layers = config.integer("num_hidden_layers", 1, most_layers),
      .max_length = length,
      .tied = config.flag("tie_word_embeddings", true),
      .body = stem == "Bert" ? "bert." : "roberta.",
      .names = {{"embedding.weight", "embeddings.word_embeddings.weight"},
                {"embedding.positions", "embeddings.position_embeddings.weight"},
                {"token_types", "embeddings.token_type_embeddings.weight"},
                {"norm.", "embeddings.LayerNorm."},
                {"blocks.#.attention.query.", "encoder.layer.#.attention.self.query."},
                {"blocks.#.attention.key.", "encoder.layer.#.attention.self.key."},
                {"blocks.#.attention.value.", "encoder.layer.#.attention.self.value."},
                {"blocks.#.attention.output.", "encoder.layer.#.attention.output.dense."},
                {"blocks.#.attention_norm.", "encoder.layer.#.attention.output.LayerNorm."},
                {"blocks.#.feed_forward.up.", "encoder.layer.#.intermediate.dense."},
                {"blocks.#.feed_forward.down.", "encoder.layer.#.output.dense."},
                {"blocks.#.feed_forward_norm.", "encoder.layer.#.output.LayerNorm."}}};
  if (stem == "Bert") {
    model.names.insert(model.names.end(), {{"head.dense.", "cls.predictions.transform.dense."},
                                           {"head.norm.", "cls.predictions.transform.LayerNorm."},
                                           {"head.output.", "cls.predictions.decoder."},
                                           {"head.output.bias", "cls.predictions.bias"}});
    model.head_activation = model.block.feed_forward.activation;
  } else {
    model.names.insert(model.names.end(), {{"head.dense.", "lm_head.dense."},
                                           {"head.norm.", "lm_head.layer_norm."},
                                           {"head.output.", "lm_head.decoder."},
                                           {"head.output.bias", "lm_head.bias"}});
    model.padding_id = config.integer("pad_token_id", 0, length - 2, 1);
    model.max_length = length - *model.padding_id - 1;
  }
  if (read_class(config, stem, "ForMaskedLM", model)) model.head = Head::masked;
  return model;
}

/// Llama 3 slows the long waves by a factor, leaves the short ones, and blends those between.
void scale_as_llama3(const Settings& config, const std::string& group, Architecture& model) {
  const double factor = config.number(group + "factor");
  const double low = config.number(group + "low_freq_factor");
  const double high = config.number(group + "high_freq_factor");
  if (!(factor >= 1)) config.refuse_value(group + "factor", "at least 1");
  if (!(high > low)) config.refuse_value(group + "high_freq_factor", "more than low_freq_factor");
  const auto trained = static_cast<double>(
      config.integer(group + "original_max_position_embeddings", 1, max_length, model.max_length));
  for (double& frequency : model.block.attention.rotary->frequencies) {
    const double rotations = trained * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((rotations - low) / (high - low), 0.0, 1.0);
    frequency *= kept + (1 - kept) / factor;
  }
}

/// Transformers 5 writes "rope_parameters", and earlier versions the other.
std::string rotary_group(const Settings& config) {
  return config.has("rope_scaling") ? "rope_scaling/" : "rope_parameters/";
}

void scale_rotary(const Settings& config, Architecture& model) {
  const std::string group = rotary_group(config);
  for (const std::string& prefix : {std::string(), group}) {
    const std::string key = prefix + "partial_rotary_factor";
    if (config.number(key, 1) != 1) config.refuse_value(key, "1");
  }
  const std::string key = group + (config.has(group + "rope_type") ? "rope_type" : "type");
  const std::string type = config.text(key, "default");
  if (type == "llama3") return scale_as_llama3(config, group, model);
  if (type != "default") config.refuse_value(key, "default or llama3");
}

Architecture llama(const Settings& config, const std::string& stem) {
  const bool qwen = stem == "Qwen2";
  require_flag(config, "use_sliding_window", false);
  for (const std::string& key : config.members("layer_types")) {
    require_text(config, key, "full_attention");
  }
  const int64_t width = size(config, "hidden_size");
  const int64_t heads = size(config, "num_attention_heads");
  const bool biased = !qwen && config.flag("attention_bias", false);
  const double base =
      config.number(rotary_group(config) + "rope_theta", config.number("rope_theta", 10000));
  Architecture model{
      .embedding = {.vocabulary = size(config, "vocab_size"), .width = width},
      .block = {.attention = {.width = width,
                              .heads = heads,
                              .kv_heads = size(config, "num_key_value_heads", heads),
                              .head_dim = size(config, "head_dim", width / heads),
                              .causal = true,
                              .rotary = Rotary{.base = base},
                              .bias = qwen || biased,
                              .output_bias = biased},
                .feed_forward = {.hidden = size(config, "intermediate_size"),
                                 .activation = activation(config, "hidden_act", "silu"),
                                 .gated = true,
                                 .bias = !qwen && config.flag("mlp_bias", false)},
                .norm = {.kind = NormKind::rms, .epsilon = config.number("rms_norm_eps", 1e-6)}},
      .layers = config.integer("num_hidden_layers", 1, most_layers),
      .max_length = config.integer("max_position_embeddings", 1, max_length, qwen ? 32768 : 2048),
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

Architecture of_family(const Settings& config, const std::string& family) {
  if (family == "gpt2") return gpt2(config);
  if (family == "bert") return bert(config, "Bert");
  if (family == "roberta") return bert(config, "Roberta");
  if (family == "xlm-roberta") return bert(config, "XLMRoberta");
  if (family == "llama") return llama(config, "Llama");
  if (family == "qwen2") return llama(config, "Qwen2");
  config.refuse_value("model_type", "gpt2, bert, roberta, xlm-roberta, llama or qwen2");
}

}  // namespace

Architecture read_architecture(const Settings& config) {
  const std::string family = config.text("model_type");
  Architecture model = of_family(config, family);
  model.family = family;
  if (config.has("quantization_config")) config.refuse_value("quantization_config", "none");
  if (!config.members("pruned_heads").empty()) config.refuse_value("pruned_heads", "none");
  require_flag(config, "add_cross_attention", false);
  require_flag(config, "is_causal", model.block.attention.causal);
  try {
    layers::check_options(Checker("has impossible sizes"), model.block);
  } catch (const std::invalid_argument& error) {
    config.refuse(error.what());
  }
  model.block.attention = layers::completed(model.block.attention);
  model.block.norm.width = model.embedding.width;
  if (model.block.attention.rotary) scale_rotary(config, model);
  return model;
}

std::optional<std::string> their_name(const Naming& naming, const std::string& ours) {
  std::string pattern(naming.ours);
  std::string theirs(naming.theirs);
  if (const std::size_t at = pattern.find('#'); at != std::string::npos) {
    if (ours.size() <= at) return std::nullopt;
    const std::string number = ours.substr(at, ours.find('.', at) - at);
    pattern.replace(at, 1, number);
    theirs.replace(theirs.find('#'), 1, number);
  }
  if (!ours.starts_with(pattern)) return std::nullopt;
  return theirs + ours.substr(pattern.size());
}

}  // namespace regard::model
