#include "layers/modules/linear.h"

namespace regard::layers {

void check_options(const Checker& check, const LinearOptions& options) {
  check.in_range("inputs", options.inputs, 1, max_width);
  check.in_range("outputs", options.outputs, 1, max_width);
}

Linear::Linear(WeightSet& set, const std::string& prefix, const LinearOptions& options)
    : weight_(set.add(prefix + "weight", {options.outputs, options.inputs})),
      bias_(options.bias ? set.add(prefix + "bias", {options.outputs}) : nullptr) {}

Product Linear::product(const ConstMatrix& x, const Matrix& y, const ConstMatrix& addend) const {
  return {.a = x,
          .side = Product::Side::transposed_weights,
          .weights = weight_,
          .c = y.data,
          .c_layout = {y.pitch},
          .columns = outputs(),
          .bias = bias_ == nullptr ? nullptr : bias_->floats(),
          .addend = addend.data,
          .addend_layout = {addend.pitch}};
}

void Linear::forward(Pass& pass, const ConstMatrix& x, const Matrix& y,
                     const ConstMatrix& addend) const {
  const Product products[] = {product(x, y, addend)};
  multiply(pass, products);
}

void Linear::backward(Pass& pass, const ConstMatrix& x_transposed, const ConstMatrix& d_y,
                      const Matrix& d_x, const ConstMatrix& addend) const {
  if (d_y.rows == 0) return;
  float* gradient = weight_->gradient();
  const Product products[] = {{.a = x_transposed,
                               .side = Product::Side::rows,
                               .rows = d_y,
                               .c = gradient,
                               .c_layout = weight_->layout(),
                               .columns = outputs(),
                               .addend = gradient,
                               .addend_layout = weight_->layout()},
                              {.a = d_y,
                               .side = Product::Side::weights,
                               .weights = weight_,
                               .c = d_x.data,
                               .c_layout = {d_x.pitch},
                               .columns = inputs(),
                               .addend = addend.data,
                               .addend_layout = {addend.pitch}}};
  multiply(pass, std::span(products, d_x.given() ? 2 : 1));
  if (bias_ != nullptr) add_rows(pass, d_y, bias_->gradient());
}

}  // namespace regard::layers
