// BERT, RoBERTa and XLM-RoBERTa.
#include "model/families/bert.h"

namespace regard::model {
namespace {

constexpr KnownKeys bert_keys{
    .name = "bert",
    .honoured =
        "hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act "
        "max_position_embeddings type_vocab_size layer_norm_eps pad_token_id",
    .harmless =
        "hidden_dropout_prob attention_probs_dropout_prob classifier_dropout directionality "
        "pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head "
        "pooler_type",
    .refused = "is_decoder=false position_embedding_type=absolute"};

Architecture read_like_bert(const Settings& config, std::string_view body) {
  Architecture model = bert_frame(config, bert_block(config), "num_hidden_layers");
  model.token_types = read_size(config, "type_vocab_size", 2);
  model.bodies = {body};
  model.names.insert(model.names.end(),
                     {{"token_types", "embeddings.token_type_embeddings.weight"},
                      {"blocks.#.attention.query.", "encoder.layer.#.attention.self.query."},
                      {"blocks.#.attention.key.", "encoder.layer.#.attention.self.key."},
                      {"blocks.#.attention.value.", "encoder.layer.#.attention.self.value."},
                      {"blocks.#.attention.output.", "encoder.layer.#.attention.output.dense."},
                      {"blocks.#.attention_norm.", "encoder.layer.#.attention.output.LayerNorm."}});
  return model;
}

Architecture read_bert(const Settings& config) {
  Architecture model = read_like_bert(config, "bert.");
  if (read_class(config, "Bert", "ForMaskedLM", model) == Class::classifier) {
    model.head.dense = layers::Tanh{};
    model.head.bias = true;
    model.names.insert(model.names.end(),
                       {{"head.dense.", "pooler.dense."}, {"head.output.", "classifier."}});
    return model;
  }
  read_masked_head(config, model.first().feed_forward.activation, model);
  model.names.insert(model.names.end(), {{"head.dense.", "cls.predictions.transform.dense."},
                                         {"head.norm.", "cls.predictions.transform.LayerNorm."},
                                         {"head.output.", "cls.predictions.decoder."},
                                         {"head.output.bias", "cls.predictions.bias"}});
  return model;
}

Architecture read_like_roberta(const Settings& config, const std::string& stem) {
  Architecture model = read_like_bert(config, "roberta.");
  add_like_roberta(config, stem, config.integer("pad_token_id", 0, model.max_length - 2, 1), model);
  return model;
}

Architecture read_roberta(const Settings& config) {
  return read_like_roberta(config, "Roberta");
}

Architecture read_xlm_roberta(const Settings& config) {
  return read_like_roberta(config, "XLMRoberta");
}

void complete_bert(const Settings& metadata, const std::string& prefix, Json& config) {
  config["layer_norm_eps"] = plain_gguf_epsilon(metadata, prefix, config);
}

}  // namespace

BlockSpec bert_block(const Settings& config) {
  return {.attention = {.width = read_size(config, "hidden_size"),
                        .heads = read_size(config, "num_attention_heads")},
          .feed_forward = {.hidden = read_size(config, "intermediate_size"),
                           .activation = read_activation(config, "hidden_act", "gelu")},
          .norm = {.epsilon = config.number("layer_norm_eps", 1e-12)},
          .pre_norm = false};
}

Architecture bert_frame(const Settings& config, const BlockSpec& block, const std::string& layers) {
  const int64_t length = read_size(config, "max_position_embeddings", 512);
  return {.embedding = {.vocabulary = read_size(config, "vocab_size"),
                        .width = block.attention.width,
                        .positions = Positions::learned,
                        .max_length = length},
          .embedding_norm = true,
          .stack = repeated(block, config, layers),
          .max_length = length,
          .names = {{"embedding.weight", "embeddings.word_embeddings.weight"},
                    {"embedding.positions", "embeddings.position_embeddings.weight"},
                    {"embedding_norm.", "embeddings.LayerNorm."},
                    {"blocks.#.feed_forward.up.", "encoder.layer.#.intermediate.dense."},
                    {"blocks.#.feed_forward.down.", "encoder.layer.#.output.dense."},
                    {"blocks.#.feed_forward_norm.", "encoder.layer.#.output.LayerNorm."}}};
}

void add_like_roberta(const Settings& config, const std::string& stem, int64_t padding_id,
                      Architecture& model) {
  model.padding_id = padding_id;
  model.max_length -= padding_id + 1;
  if (read_class(config, stem, "ForMaskedLM", model) == Class::classifier) {
    model.head.dense = layers::Tanh{};
    model.head.bias = true;
    model.names.insert(model.names.end(), {{"head.dense.", "classifier.dense."},
                                           {"head.output.", "classifier.out_proj."}});
    return;
  }
  read_masked_head(config, Activation::gelu, model);
  model.names.insert(model.names.end(), {{"head.dense.", "lm_head.dense."},
                                         {"head.norm.", "lm_head.layer_norm."},
                                         {"head.output.", "lm_head.decoder."},
                                         {"head.output.bias", "lm_head.bias"}});
}

void read_masked_head(const Settings& config, Activation activation, Architecture& model) {
  model.head = {.task = model.head.task,
                .dense = activation,
                .norm = true,
                .bias = true,
                .tied = config.flag("tie_word_embeddings", true)};
}

constinit const Family bert_family{"bert", &bert_keys, read_bert, "Bert", {"bert", complete_bert}};
constinit const Family roberta_family{"roberta", &bert_keys, read_roberta, "Roberta"};
constinit const Family xlm_roberta_family{"xlm-roberta", &bert_keys, read_xlm_roberta,
                                          "XLMRoberta"};

}  // namespace regard::model
