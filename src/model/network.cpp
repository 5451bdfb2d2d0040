#include "model/network.h"

#include <map>

namespace regard::model {

Network::Network(Architecture architecture, layers::WeightSet& set)
    : architecture_(std::move(architecture)),
      embedding_(set, "embedding.", architecture_.embedding),
      norm_(set, "norm.", architecture_.first().norm) {
  const Architecture& model = architecture_;
  const int64_t width = model.embedding.width;
  const int64_t vocabulary = model.embedding.vocabulary;
  if (model.token_types > 0) token_types_ = set.add("token_types", {model.token_types, width});
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    blocks_.emplace_back(set, "blocks." + std::to_string(layer) + ".", model.blocks[layer]);
  }
  std::map<std::vector<double>, int64_t> tables;
  for (const BlockSpec& block : model.blocks) {
    const Rotary rotary = block.attention.rotary.value_or(Rotary{});
    rotary_tables_.push_back(
        tables.try_emplace(rotary.frequencies, std::ssize(tables)).first->second);
  }
  if (model.head == Head::none) return;
  layers::Weights* bias = nullptr;
  if (model.head == Head::masked) {
    head_dense_.emplace(set, "head.dense.", LinearOptions{width, width});
    head_norm_.emplace(set, "head.norm.", model.first().norm);
    bias = set.add("head.output.bias", {vocabulary});
  }
  output_.emplace(
      model.tied ? embedding_.table() : set.add("head.output.weight", {vocabulary, width}), bias);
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
    for (const layers::ResidualBlock& block : blocks_) block.attention().check_cache(check, *cache);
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

void Network::embed(Pass& pass, Integers ids, Batch& batch, const Matrix& x) const {
  if (const std::optional<int64_t> padding = architecture_.padding_id) {
    for (int64_t index = 0, last = 0; index < batch.tokens(); ++index) {
      int64_t& position = batch.positions[index];
      if (position == 0) last = *padding;
      position = ids[index] == *padding ? *padding : ++last;
    }
  }
  embedding_.forward(pass, ids, batch.positions, x);
  if (token_types_ != nullptr) {  // All tokens are of the first type.
    pass.each_row(x, 4,
                  [&](int64_t row) { layers::add_table_row(*token_types_, 0, 1, x.row(row)); });
  }
  if (!architecture_.first().pre_norm) norm_.forward(pass, x, x);
}

Matrix Network::states(Pass& pass, Integers ids, Batch& batch, int64_t rows, Saved* saved) const {
  Matrix x = pass.keep(batch.tokens(), architecture_.embedding.width);
  const auto next = [&] { return pass.trains() ? pass.keep(x.rows, x.columns) : x; };
  embed(pass, ids, batch, x);
  std::vector<ConstMatrix> tables;  // Of rotary angles, which layers with like frequencies share.
  for (int64_t layer = 0; layer < architecture_.layers(); ++layer) {
    if (rotary_tables_[layer] == std::ssize(tables)) {
      batch.angles = {};
      blocks_[layer].attention().prepare(pass, batch);
      tables.push_back(batch.angles);
    }
    batch.angles = tables[rotary_tables_[layer]];
    // In the last block, the other rows give only their keys and values.
    const Matrix y = next().last(layer + 1 == architecture_.layers() ? rows : x.rows);
    const layers::ResidualBlock::Saved block = blocks_[layer].forward(pass, batch, layer, x, y);
    if (saved != nullptr) saved->blocks.push_back(block);
    x = y;
  }
  if (saved != nullptr) saved->last = x;
  if (!architecture_.first().pre_norm) return x;
  const Matrix normed = next();
  norm_.forward(pass, x, normed);
  return normed;
}

void Network::logits(Pass& pass, const ConstMatrix& states, const Matrix& out) const {
  if (!head_dense_) return output_->forward(pass, states, out);
  const auto scope = pass.scope();
  const Matrix hidden = pass.temporary(states.rows, states.columns);
  head_dense_->forward(pass, states, hidden);
  layers::activate(pass, architecture_.head_activation, hidden, {}, hidden);
  head_norm_->forward(pass, hidden, hidden);
  output_->forward(pass, hidden, out);
}

void Network::backward(Pass& pass, Integers ids, const Batch& batch, const Saved& saved,
                       const ConstMatrix& states, const ConstMatrix& d_logits) const {
  const auto scope = pass.scope();
  const Matrix d = pass.temporary(states.rows, states.columns);
  output_->backward(pass, layers::transpose(pass, states), d_logits, d);
  norm_.backward(pass, saved.last, d, d);
  for (int64_t layer = architecture_.layers() - 1; layer >= 0; --layer) {
    blocks_[layer].backward(pass, saved.blocks[layer], d, d);
  }
  embedding_.backward(pass, ids, batch.positions, d);
}

}  // namespace regard::model
