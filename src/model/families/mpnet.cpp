// MPNet: RoBERTa with T5's relative bias.
#include "model/families/bert.h"

namespace regard::model {
namespace {

constexpr KnownKeys mpnet_keys{
    .name = "mpnet",
    .honoured =
        "hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act "
        "max_position_embeddings layer_norm_eps",
    .harmless = "hidden_dropout_prob attention_probs_dropout_prob",
    // Transformers uses 32 buckets whatever this says.
    .refused = "relative_attention_num_buckets=32"};

Architecture read_mpnet(const Settings& config) {
  Architecture model = bert_frame(config, bert_block(config), "num_hidden_layers");
  model.stack.buckets = {32, 128};
  model.bodies = {"mpnet."};
  model.names.insert(model.names.end(),
                     {{"relative_bias", "encoder.relative_attention_bias.weight"},
                      {"blocks.#.attention.query.", "encoder.layer.#.attention.attn.q."},
                      {"blocks.#.attention.key.", "encoder.layer.#.attention.attn.k."},
                      {"blocks.#.attention.value.", "encoder.layer.#.attention.attn.v."},
                      {"blocks.#.attention.output.", "encoder.layer.#.attention.attn.o."},
                      {"blocks.#.attention_norm.", "encoder.layer.#.attention.LayerNorm."}});
  if (model.max_length < 3) config.refuse_value("max_position_embeddings", "at least 3");
  add_like_roberta(config, "MPNet", 1, model);
  return model;
}

}  // namespace

constinit const Family mpnet_family{"mpnet", &mpnet_keys, read_mpnet, "MPNet"};

}  // namespace regard::model
