#include "layers/modules/residual_block.h"

#include <numeric>

namespace regard::layers {
namespace {

template <class Options>
Options with_width(Options part, const BlockSpec& block) {
  if (part.width == 0) part.width = block.attention.width;
  return part;
}

std::optional<Norm> norm_if(bool has, WeightSet& set, const std::string& prefix,
                            const BlockSpec& block) {
  if (!has) return std::nullopt;
  return Norm(set, prefix, with_width(block.norm, block), block.norm_bias);
}

std::optional<NormOptions> head_norm_of(const BlockSpec& block) {
  if (!block.head_norms) return std::nullopt;
  return NormOptions{*completed(block.attention).head_dim, block.norm.kind, block.norm.epsilon};
}

}  // namespace

void check_options(const Checker& check, const BlockSpec& options) {
  check_options(check, options.attention);
  const int64_t width = options.attention.width;
  for (const int64_t other : {options.feed_forward.width, options.norm.width,
                              options.attention.source_width.value_or(0)}) {
    if (other != 0 && other != width) {
      check.refuse("a part has width ", other, ", expected that of the attention, ", width);
    }
  }
  check_options(check, with_width(options.feed_forward, options));
  check_options(check, with_width(options.norm, options));
}

ResidualBlock::ResidualBlock(WeightSet& set, const std::string& prefix, const BlockSpec& options)
    : pre_norm_(options.pre_norm),
      attention_norm_(norm_if(options.attention_norm, set, prefix + "attention_norm.", options)),
      attention_(set, prefix + "attention.", options.attention, head_norm_of(options)),
      feed_forward_norm_(*norm_if(true, set, prefix + "feed_forward_norm.", options)),
      feed_forward_(set, prefix + "feed_forward.", with_width(options.feed_forward, options)),
      attention_output_norm_(
          norm_if(options.output_norms, set, prefix + "attention_output_norm.", options)),
      feed_forward_output_norm_(
          norm_if(options.output_norms, set, prefix + "feed_forward_output_norm.", options)),
      cross_attention_norm_(
          norm_if(options.cross_attention, set, prefix + "cross_attention_norm.", options)) {
  if (!options.cross_attention) return;
  MultiHeadAttentionOptions cross = options.attention;
  cross.causal = false;
  cross.window = {};
  cross.rotary.reset();
  cross_attention_.emplace(set, prefix + "cross_attention.", cross);
}

ResidualBlock::Saved ResidualBlock::forward(Pass& pass, const Batch& batch, int64_t layer,
                                            const ConstMatrix& x, const Matrix& y,
                                            const Wanted& wanted) const {
  const auto scope = pass.scope();
  const auto next = [&] { return pass.trains() ? pass.keep(y.rows, y.columns) : y; };
  const Matrix normed = pass.keep(pre_norm_ ? x.rows : y.rows, x.columns);
  const Matrix attended = next();
  // `sublayer(result, addend)`
  const auto add = [&](const std::optional<Norm>& norm, const Matrix& sum,
                       const ConstMatrix& addend, const auto& sublayer) {
    if (!norm) return sublayer(sum, addend);
    const Matrix result = pass.temporary(sum.rows, sum.columns);
    const auto saved = sublayer(result, ConstMatrix{});
    norm->forward_adding(pass, result, addend, sum);
    return saved;
  };
  const bool norms_input = pre_norm_ && attention_norm_;
  if (norms_input) attention_norm_->forward(pass, x, normed);
  const ConstMatrix input = norms_input ? normed : x;
  const MultiHeadAttention::Saved attention =
      add(attention_output_norm_, attended, batch.select(pass, x, wanted),
          [&](const Matrix& result, const ConstMatrix& addend) {
            return attention_.forward(pass,
                                      {.x = batch.select(pass, input, wanted),
                                       .source = input,
                                       .batch = batch,
                                       .layer = layer,
                                       .wanted = wanted},
                                      result, addend);
          });
  if (!pre_norm_) {
    attention_norm_->forward(pass, attended, normed);
    const Matrix sum = next();
    const FeedForward::Saved feed_forward = feed_forward_.forward(pass, normed, sum, normed);
    feed_forward_norm_.forward(pass, sum, y);
    return {attention, feed_forward, {attended, sum}};
  }
  const Matrix hidden = pass.trains() ? next() : normed.part(0, y.rows);
  if (cross_attention_) {
    cross_attention_norm_->forward(pass, attended, hidden);
    cross_attention_->recall(pass, batch, wanted.offsets, layer, hidden, attended, attended);
  }
  feed_forward_norm_.forward(pass, attended, hidden);
  const FeedForward::Saved feed_forward = add(
      feed_forward_output_norm_, y, attended, [&](const Matrix& result, const ConstMatrix& addend) {
        return feed_forward_.forward(pass, hidden, result, addend);
      });
  return {attention, feed_forward, {x, attended}};
}

void ResidualBlock::share_among_heads(Pass& pass, const float* mixed, std::vector<double> direction,
                                      float* shares) const {
  const auto scope = pass.scope();
  const Matrix results = attention_.project_heads(pass, mixed);
  const int64_t heads = results.rows - 2;
  if (attention_output_norm_) attention_output_norm_->fold_into(direction, results.row(heads + 1));
  const auto along = [&](int64_t row) {
    return std::inner_product(direction.begin(), direction.end(), results.row(row), 0.0);
  };
  for (int64_t head = 0; head < heads; ++head) {
    shares[head] = static_cast<float>(along(head) - along(heads));
  }
}

void ResidualBlock::backward(Pass& pass, const Saved& saved, const ConstMatrix& d_y,
                             const Matrix& d_x) const {
  const auto scope = pass.scope();
  const Matrix d = pass.temporary(d_y.rows, d_y.columns);
  if (pre_norm_) {
    feed_forward_.backward(pass, saved.feed_forward, d_y, d);
    feed_forward_norm_.backward(pass, saved.norm_inputs[1], d, d_x, d_y);
    attention_.backward(pass, saved.attention, d_x, d, d);
    attention_norm_->backward(pass, saved.norm_inputs[0], d, d_x, d_x);
  } else {
    feed_forward_norm_.backward(pass, saved.norm_inputs[1], d_y, d);
    feed_forward_.backward(pass, saved.feed_forward, d, d, d);
    attention_norm_->backward(pass, saved.norm_inputs[0], d, d);
    attention_.backward(pass, saved.attention, d, d_x, d_x, d);
  }
}

}  // namespace regard::layers
