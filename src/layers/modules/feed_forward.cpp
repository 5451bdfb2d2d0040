#include "layers/modules/feed_forward.h"

#include "layers/quantised/integer_product.h"

namespace regard::layers {

void check_options(const Checker& check, const FeedForwardOptions& options) {
  check.in_range("width", options.width, 1, max_width);
  check.in_range("hidden", options.hidden, 1, max_width);
  check.in_range("activation", static_cast<int>(options.activation), 0,
                 static_cast<int>(Activation::relu));
}

void activate(const Pass& pass, Activation function, const ConstMatrix& before,
              const ConstMatrix& factor, const Matrix& after) {
  pass.spread_rows(before, 8, [&](int64_t row) {
    pass.kernels().activate(function, before.row(row), factor.row(row), before.width(),
                            after.row(row));
  });
}

FeedForward::FeedForward(WeightSet& set, const std::string& prefix,
                         const FeedForwardOptions& options)
    : activation_(options.activation),
      before_(set, prefix + (options.gated ? "gate." : "up."),
              {options.width, options.hidden, options.bias}),
      down_(set, prefix + "down.", {options.hidden, options.width, options.bias}) {
  if (options.gated) {
    factor_.emplace(set, prefix + "up.",
                    LinearOptions{options.width, options.hidden, options.bias});
  }
}

FeedForward::Saved FeedForward::forward(Pass& pass, const ConstMatrix& x, const Matrix& y,
                                        const ConstMatrix& addend) const {
  const auto scope = pass.scope();
  const Product firsts[] = {before_.product(x, {}), factor_.value_or(before_).product(x, {})};
  const std::span first(firsts, factor_ ? 2 : 1);
  const Product last = down_.product({nullptr, x.rows, down_.inputs()}, y, addend);
  if (fuses_feed_forward(pass, first, last)) {
    feed_forward_quantised(pass, first, activation_, last);
    return {};
  }
  const auto hidden = [&] { return pass.keep(x.rows, before_.outputs()); };
  const Matrix before = hidden();
  const Saved saved{x, before, factor_ ? hidden() : Matrix{}, pass.trains() ? hidden() : before};
  if (factor_) {
    const Product products[] = {before_.product(x, before), factor_->product(x, saved.factor)};
    multiply(pass, products);
  } else {
    before_.forward(pass, x, before);
  }
  activate(pass, activation_, before, saved.factor, saved.after);
  down_.forward(pass, saved.after, y, addend);
  return saved;
}

void FeedForward::backward(Pass& pass, const Saved& saved, const ConstMatrix& d_y,
                           const Matrix& d_x, const ConstMatrix& addend) const {
  const auto scope = pass.scope();
  // Each gradient takes the place of a matrix that is no longer needed.
  const Matrix& d_before = saved.after;
  const Matrix& d_factor = saved.before;
  down_.backward(pass, transpose(pass, saved.after), d_y, d_before);
  pass.each_row(d_before, 4, [&](int64_t row) {
    pass.kernels().activate_backward(activation_, saved.before.row(row), saved.factor.row(row),
                                     d_before.width(), d_before.row(row), d_factor.row(row));
  });
  const Matrix x_transposed = transpose(pass, saved.x);
  before_.backward(pass, x_transposed, d_before, d_x, addend);
  if (factor_) factor_->backward(pass, x_transposed, d_factor, d_x, d_x);
}

}  // namespace regard::layers
