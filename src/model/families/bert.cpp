// BERT, RoBERTa and XLM-RoBERTa.
#include "model/families/family.h"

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
        "pooler_type sbert_ce_default_activation_function sentence_transformers",
    .refused = "is_decoder=false position_embedding_type=absolute"};

Architecture read_like_bert(const Settings& config, const std::string& stem) {
  const int64_t width = read_size(config, "hidden_size");
  const int64_t length = read_size(config, "max_position_embeddings", 512);
  const BlockSpec block{
      .attention = {.width = width, .heads = read_size(config, "num_attention_heads")},
      .feed_forward = {.hidden = read_size(config, "intermediate_size"),
                       .activation = read_activation(config, "hidden_act", "gelu")},
      .norm = {.epsilon = config.number("layer_norm_eps", 1e-12)},
      .pre_norm = false};
  Architecture model{
      .embedding = {.vocabulary = read_size(config, "vocab_size"),
                    .width = width,
                    .positions = Positions::learned,
                    .max_length = length},
      .token_types = read_size(config, "type_vocab_size", 2),
      .blocks = repeated(block, config, "num_hidden_layers"),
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
    model.head_activation = block.feed_forward.activation;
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

Architecture read_bert(const Settings& config) {
  return read_like_bert(config, "Bert");
}

Architecture read_roberta(const Settings& config) {
  return read_like_bert(config, "Roberta");
}

Architecture read_xlm_roberta(const Settings& config) {
  return read_like_bert(config, "XLMRoberta");
}

}  // namespace

constinit const Family bert_family{"bert", &bert_keys, read_bert};
constinit const Family roberta_family{"roberta", &bert_keys, read_roberta};
constinit const Family xlm_roberta_family{"xlm-roberta", &bert_keys, read_xlm_roberta};

}  // namespace regard::model
