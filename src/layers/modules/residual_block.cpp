#include "layers/modules/residual_block.h"

namespace regard::layers {
namespace {

template <class Options>
Options with_width(Options part, const BlockSpec& block) {
  if (part.width == 0) part.width = block.attention.width;
  return part;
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
      attention_norm_(set, prefix + "attention_norm.", with_width(options.norm, options)),
      attention_(set, prefix + "attention.", options.attention),
      feed_forward_norm_(set, prefix + "feed_forward_norm.", with_width(options.norm, options)),
      feed_forward_(set, prefix + "feed_forward.", with_width(options.feed_forward, options)) {}

ResidualBlock::Saved ResidualBlock::forward(Pass& pass, const Batch& batch, int64_t layer,
                                            const ConstMatrix& x, const Matrix& y) const {
  const auto scope = pass.scope();
  const auto next = [&] { return pass.trains() ? pass.keep(y.rows, y.columns) : y; };
  const Matrix normed = pass.keep(pre_norm_ ? x.rows : y.rows, x.columns);
  const Matrix attended = next();
  const auto attend = [&](const ConstMatrix& input) {
    return attention_.forward(
        pass, {.x = input.last(y.rows), .source = input, .batch = batch, .layer = layer}, attended,
        x.last(y.rows));
  };
  if (pre_norm_) {
    attention_norm_.forward(pass, x, normed);
    const MultiHeadAttention::Saved attention = attend(normed);
    const Matrix hidden = pass.trains() ? next() : normed.last(y.rows);
    feed_forward_norm_.forward(pass, attended, hidden);
    return {attention, feed_forward_.forward(pass, hidden, y, attended), {x, attended}};
  }
  const MultiHeadAttention::Saved attention = attend(x);
  attention_norm_.forward(pass, attended, normed);
  const Matrix sum = next();
  const FeedForward::Saved feed_forward = feed_forward_.forward(pass, normed, sum, normed);
  feed_forward_norm_.forward(pass, sum, y);
  return {attention, feed_forward, {attended, sum}};
}

void ResidualBlock::backward(Pass& pass, const Saved& saved, const ConstMatrix& d_y,
                             const Matrix& d_x) const {
  const auto scope = pass.scope();
  const Matrix d = pass.temporary(d_y.rows, d_y.columns);
  if (pre_norm_) {
    feed_forward_.backward(pass, saved.feed_forward, d_y, d);
    feed_forward_norm_.backward(pass, saved.norm_inputs[1], d, d_x, d_y);
    attention_.backward(pass, saved.attention, d_x, d, d);
    attention_norm_.backward(pass, saved.norm_inputs[0], d, d_x, d_x);
  } else {
    feed_forward_norm_.backward(pass, saved.norm_inputs[1], d_y, d);
    feed_forward_.backward(pass, saved.feed_forward, d, d, d);
    attention_norm_.backward(pass, saved.norm_inputs[0], d, d);
    attention_.backward(pass, saved.attention, d, d_x, d_x, d);
  }
}

}  // namespace regard::layers
