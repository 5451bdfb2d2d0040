#include "model/network.h"

namespace regard::model {
namespace {

std::optional<layers::Norm> outer_norm(bool has, layers::WeightSet& set, const std::string& prefix,
                                       const BlockSpec& like) {
  return has ? std::optional(layers::Norm(set, prefix, like.norm, like.norm_bias)) : std::nullopt;
}

}  // namespace

// A GGUF file's fingerprint follows the order in which weights are added.
Network::Network(Architecture architecture, layers::WeightSet& set)
    : architecture_(std::move(architecture)),
      embedding_(set, "embedding.", architecture_.embedding),
      embedding_norm_(
          outer_norm(architecture_.embedding_norm, set, "embedding_norm.", architecture_.first())),
      token_types_(
          architecture_.token_types == 0
              ? nullptr
              : set.add("token_types", {architecture_.token_types, architecture_.embedding.width})),
      stack_(architecture_.stack, "", set) {
  if (architecture_.encoder) encoder_.emplace(*architecture_.encoder, "encoder.", set);
  const HeadSpec& head = architecture_.head;
  if (head.task == HeadSpec::Task::none) return;
  const int64_t width = architecture_.embedding.width;
  const int64_t outputs =
      head.predicts_tokens() ? architecture_.embedding.vocabulary : std::ssize(head.labels);
  if (head.dense)
    head_dense_.emplace(set, "head.dense.", LinearOptions{width, width, head.dense_bias},
                        *head.dense);
  head_norm_ = outer_norm(head.norm, set, "head.norm.", architecture_.first());
  layers::Weights* bias = head.bias ? set.add("head.output.bias", {outputs}) : nullptr;
  output_.emplace(head.tied ? embedding_.table() : set.add("head.output.weight", {outputs, width}),
                  bias);
}

void Network::finish_loading() {
  stack_.finish_loading();
  if (encoder_) encoder_->finish_loading();
}

void Network::check(const Checker& check, Integers ids, Integers offsets,
                    const layers::Continued& continued) const {
  check.in_range("the number of tokens", std::ssize(ids), 0, layers::max_rows);
  layers::check_offsets(check, "offsets", offsets, std::ssize(ids));
  embedding_.check_ids(check, ids);
  const KVCache* cache = continued.cache;
  if (cache != nullptr) {
    if (cache->options().layers != architecture_.layers()) {
      check.refuse("the cache has ", cache->options().layers, " layers, expected ",
                   architecture_.layers());
    }
    for (const layers::ResidualBlock& block : stack_.blocks())
      block.attention().check_cache(check, *cache);
  }
  for (std::size_t index = 0; index + 1 < offsets.size(); ++index) {
    const int64_t before = cache == nullptr ? 0 : cache->length(continued.sequences[index]);
    for (int64_t layer = 1; cache != nullptr && layer < architecture_.layers(); ++layer) {
      if (cache->length(continued.sequences[index], layer) != before) {
        check.refuse("the cache's sequence is mid-step, expected one length in all its layers");
      }
    }
    const int64_t length = before + offsets[index + 1] - offsets[index];
    if (length > architecture_.max_length) {
      check.refuse("the input has ", length, " tokens, expected at most the model's window of ",
                   architecture_.max_length);
    }
  }
}

Matrix Network::embed(Pass& pass, Integers ids, Batch& batch) const {
  const Matrix x = pass.keep(batch.tokens(), architecture_.embedding.width);
  if (const std::optional<int64_t> padding = architecture_.padding_id) {
    for (int64_t index = 0, last = 0; index < batch.tokens(); ++index) {
      int64_t& position = batch.positions[index];
      if (position == 0) last = *padding;
      position = ids[index] == *padding ? *padding : ++last;
    }
  }
  embedding_.forward(pass, ids, batch.positions, x);
  if (token_types_ != nullptr) {
    pass.each_row(x, 4, [&](int64_t row) {
      layers::add_table_row(*token_types_, batch.token_types.empty() ? 0 : batch.token_types[row],
                            1, x.row(row));
    });
  }
  if (embedding_norm_) embedding_norm_->forward(pass, x, x);
  return x;
}

Matrix Network::states(Pass& pass, Integers ids, Batch& batch, const Wanted& wanted,
                       Saved* saved) const {
  return stack_.forward(pass, batch, embed(pass, ids, batch), wanted, saved);
}

Matrix Network::text_states(Pass& pass, Integers ids, Batch& batch) const {
  return (encoder_ ? *encoder_ : stack_)
      .forward(pass, batch, embed(pass, ids, batch), {batch.offsets}, nullptr);
}

void Network::read_sources(Pass& pass, Integers ids, Batch& batch) const {
  const auto scope = pass.scope();
  const Matrix states = text_states(pass, ids, batch);
  for (int64_t layer = 0; layer < architecture_.layers(); ++layer)
    stack_.blocks()[layer].cross_attention().remember(pass, batch, layer, states);
}

void Network::logits(Pass& pass, const Matrix& states, const Matrix& out) const {
  const auto scope = pass.scope();
  const Matrix hidden = head_dense_ ? head_dense_->forward(pass, states) : states;
  if (head_norm_) head_norm_->forward(pass, hidden, hidden);
  if (const float scale = architecture_.head.scale; scale != 1) {
    pass.each_row(hidden, 1, [&](int64_t row) {
      for (float& value : std::span(hidden.row(row), hidden.columns)) value *= scale;
    });
  }
  output_->forward(pass, hidden, out);
}

void Network::share_logits(Pass& pass, const std::map<int64_t, float>& factors,
                           const ConstMatrix& mixed, const float* last, float* shares) const {
  if (head_dense_ || head_norm_ || !stack_.norm()) {
    Checker("attribute").refuse("the model's logits are not linear in its heads' outputs");
  }
  const Matrix row = pass.temporary(1, architecture_.embedding.width);
  std::fill_n(row.data, row.pitch, 0.0F);
  for (const auto& [token, factor] : factors) {
    layers::add_table_row(output_->weight(), token, factor * architecture_.head.scale, row.data);
  }
  std::vector<double> direction(row.data, row.data + row.columns);
  stack_.norm()->fold_into(direction, last);
  for (int64_t layer = 0; layer < mixed.rows; ++layer) {
    stack_.blocks()[layer].share_among_heads(
        pass, mixed.row(layer), direction, shares + layer * architecture_.first().attention.heads);
  }
}

void Network::classify(Pass& pass, Integers ids, Batch& batch, const Matrix& out) const {
  const auto scope = pass.scope();
  const HeadSpec& head = architecture_.head;
  if (head.pooling == PoolingMode::first) {
    return logits(pass, states(pass, ids, batch, {layers::even_offsets(pass, out.rows, 1), true}),
                  out);
  }
  const Matrix all = states(pass, ids, batch, {batch.offsets});
  const Matrix pooled = pool(pass, all, batch.offsets, {&head.pooling, 1});
  for (int64_t text = 0; head.padding_id && text < out.rows; ++text) {
    int64_t last = batch.offsets[text + 1] - 1;
    while (last > batch.offsets[text] && ids[last] == head.padding_id) --last;
    std::copy_n(all.row(last), all.columns, pooled.row(text));
  }
  logits(pass, pooled, out);
}

void Network::backward(Pass& pass, Integers ids, const Batch& batch, const Saved& saved,
                       const ConstMatrix& states, const ConstMatrix& d_logits) const {
  const auto scope = pass.scope();
  const Matrix d = pass.temporary(states.rows, states.columns);
  output_->backward(pass, layers::transpose(pass, states), d_logits, d);
  stack_.backward(pass, saved, d);
  embedding_.backward(pass, ids, batch.positions, d);
}

}  // namespace regard::model
