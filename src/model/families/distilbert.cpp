// DistilBERT.
#include "model/families/bert.h"

namespace regard::model {
namespace {

constexpr KnownKeys distilbert_keys{
    .name = "distilbert",
    .honoured =
        "dim n_layers n_heads hidden_dim activation max_position_embeddings hidden_size "
        "num_attention_heads num_hidden_layers",
    // The checkpoint has sinusoidal positions as it has learned ones.
    .harmless =
        "sinusoidal_pos_embds dropout attention_dropout qa_dropout seq_classif_dropout "
        "tie_weights_"};

Architecture read_distilbert(const Settings& config) {
  const BlockSpec block{
      .attention = {.width = read_size(config, "hidden_size", "dim", {}),
                    .heads = read_size(config, "num_attention_heads", "n_heads", {})},
      .feed_forward = {.hidden = read_size(config, "hidden_dim"),
                       .activation = read_activation(config, "activation", "gelu")},
      .norm = {.epsilon = 1e-12},
      .pre_norm = false};
  Architecture model =
      bert_frame(config, block, config.has("num_hidden_layers") ? "num_hidden_layers" : "n_layers");
  model.bodies = {"distilbert."};
  model.names.insert(model.names.end(),
                     {{"blocks.#.attention.query.", "transformer.layer.#.attention.q_lin."},
                      {"blocks.#.attention.key.", "transformer.layer.#.attention.k_lin."},
                      {"blocks.#.attention.value.", "transformer.layer.#.attention.v_lin."},
                      {"blocks.#.attention.output.", "transformer.layer.#.attention.out_lin."},
                      {"blocks.#.attention_norm.", "transformer.layer.#.sa_layer_norm."},
                      {"blocks.#.feed_forward.up.", "transformer.layer.#.ffn.lin1."},
                      {"blocks.#.feed_forward.down.", "transformer.layer.#.ffn.lin2."},
                      {"blocks.#.feed_forward_norm.", "transformer.layer.#.output_layer_norm."}});
  if (read_class(config, "DistilBert", "ForMaskedLM", model) == Class::classifier) {
    model.head.dense = Activation::relu;
    model.head.bias = true;
    model.names.insert(model.names.end(),
                       {{"head.dense.", "pre_classifier."}, {"head.output.", "classifier."}});
    return model;
  }
  read_masked_head(config, block.feed_forward.activation, model);
  model.names.insert(model.names.end(), {{"head.dense.", "vocab_transform."},
                                         {"head.norm.", "vocab_layer_norm."},
                                         {"head.output.", "vocab_projector."}});
  return model;
}

}  // namespace

constinit const Family distilbert_family{"distilbert", &distilbert_keys, read_distilbert, "Bert"};

}  // namespace regard::model
