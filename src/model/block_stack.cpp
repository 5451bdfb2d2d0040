#include "model/block_stack.h"

#include <cmath>
#include <map>

#include "layers/modules/embedding.h"

namespace regard::model {
namespace {

/// For a key so far after its query. It rounds in float32, as the models were trained.
int64_t bucket_of(const Buckets& buckets, bool causal, int64_t ahead) {
  const int64_t count = causal ? buckets.count : buckets.count / 2;
  const int64_t first = !causal && ahead > 0 ? count : 0;
  const int64_t distance = causal ? std::max<int64_t>(-ahead, 0) : std::abs(ahead);
  const int64_t exact = count / 2;
  if (distance < exact) return first + distance;
  const auto whole = static_cast<float>(
      std::log(static_cast<double>(buckets.farthest) / static_cast<double>(exact)));
  const float share = std::log(static_cast<float>(distance) / static_cast<float>(exact)) / whole;
  return first + std::min(exact + static_cast<int64_t>(share * static_cast<float>(count - exact)),
                          count - 1);
}

}  // namespace

BlockStack::BlockStack(const StackSpec& spec, const std::string& prefix, layers::WeightSet& set)
    : buckets_(spec.buckets), causal_(spec.blocks[0].attention.causal) {
  const BlockSpec& first = spec.blocks[0];
  if (first.pre_norm) norm_.emplace(set, prefix + "norm.", first.norm, first.norm_bias);
  if (buckets_)
    bucket_biases_ = set.add(prefix + "relative_bias", {buckets_->count, first.attention.heads});
  std::map<std::vector<double>, int64_t> tables;
  for (const BlockSpec& block : spec.blocks) {
    blocks_.emplace_back(set, prefix + "blocks." + std::to_string(blocks_.size()) + ".", block);
    const Rotary rotary = block.attention.rotary.value_or(Rotary{});
    rotary_tables_.push_back(
        tables.try_emplace(rotary.frequencies, std::ssize(tables)).first->second);
  }
}

void BlockStack::finish_loading() {
  if (!buckets_) return;
  const int64_t radius = buckets_->farthest;
  const int64_t heads = bucket_biases_->inputs();
  relative_bias_.assign((2 * radius + 1) * heads, 0);
  for (int64_t ahead = -radius; ahead <= radius; ++ahead) {
    layers::add_table_row(*bucket_biases_, bucket_of(*buckets_, causal_, ahead), 1,
                          &relative_bias_[(radius + ahead) * heads]);
  }
}

Matrix BlockStack::forward(Pass& pass, Batch& batch, Matrix x, const Wanted& wanted,
                           Saved* saved) const {
  const auto next = [&] { return pass.trains() ? pass.keep(x.rows, x.columns) : x; };
  const auto show = [&](int64_t layer) {
    if (batch.watch != nullptr && batch.watch->states) batch.watch->states(layer, x);
  };
  if (buckets_) {
    batch.relative_bias =
        ConstView(relative_bias_.data(), {2 * buckets_->farthest + 1, bucket_biases_->inputs()})
            .transposed(0, 1);
  }
  std::vector<ConstMatrix> tables;  // Of rotary angles, which layers with like frequencies share.
  for (int64_t layer = 0; layer < std::ssize(blocks_); ++layer) {
    if (rotary_tables_[layer] == std::ssize(tables)) {
      batch.angles = {};
      blocks_[layer].attention().prepare(pass, batch);
      tables.push_back(batch.angles);
    }
    batch.angles = tables[rotary_tables_[layer]];
    if (batch.watch != nullptr && layer < batch.watch->first_layer) continue;
    show(layer);
    // In the last block, the other rows give only their keys and values.
    const Wanted rows = layer + 1 == std::ssize(blocks_) ? wanted : Wanted{batch.offsets};
    const Matrix y = next().part(0, rows.offsets.back());
    const layers::ResidualBlock::Saved block =
        blocks_[layer].forward(pass, batch, layer, x, y, rows);
    if (saved != nullptr) saved->blocks.push_back(block);
    x = y;
  }
  show(std::ssize(blocks_));
  if (saved != nullptr) saved->last = x;
  if (!norm_) return x;
  const Matrix normed = next();
  norm_->forward(pass, x, normed);
  return normed;
}

void BlockStack::backward(Pass& pass, const Saved& saved, const Matrix& d) const {
  norm_->backward(pass, saved.last, d, d);
  for (int64_t layer = std::ssize(blocks_) - 1; layer >= 0; --layer)
    blocks_[layer].backward(pass, saved.blocks[layer], d, d);
}

}  // namespace regard::model
