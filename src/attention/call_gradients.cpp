// The checks of the backward pass's own arguments.
#include "attention/call.h"

namespace regard {

Dims Call::gradient_shape(int64_t heads, int64_t length, int64_t width) const {
  Dims shape = out_shape_;
  shape[-1] = width;
  shape[problem_.packed() ? -3 : -2] = length;
  if (shape.size() > 2) shape[problem_.packed() ? -2 : -3] = heads;
  return shape;
}

Call::GradientShapes Call::gradient_shapes() const {
  const Problem& p = problem_;
  return {.q = gradient_shape(p.heads, p.query_len, p.head_dim),
          .k = gradient_shape(p.kv_heads, p.key_len, p.head_dim),
          .v = gradient_shape(p.kv_heads, p.key_len, p.value_dim)};
}

Differentials Call::differentials(const BackwardInputs& inputs, const Gradients& gradients) const {
  if (problem_.tolerance > 0) {
    check_.refuse("tolerance is ", problem_.tolerance, ", expected 0: skipping has no gradients");
  }
  const DType dtype = problem_.q.first().dtype;
  const DType key_dtype = problem_.k.first().dtype;
  const Dims rows = drop_last(out_shape_, 1);
  const auto input = [&](Name name, const ConstView& view, DType expected, const Dims& shape,
                         Axes axes) {
    check_.input(name, view, expected, shape);
    return Input(problem_.packed() ? view.transposed(0, 1) : view, problem_.batch, axes);
  };
  const auto matrices = [&](Name name, const std::optional<View>& view, DType expected,
                            const Dims& shape) {
    return view ? output(name, *view, expected, shape, Axes::head_row_column) : Output();
  };
  const auto sum = [&](Name name, const std::optional<View>& view,
                       const std::optional<Dims>& shape) {
    if (view && !shape) check_.refuse(name, " was asked for, expected that input to be given too");
    if (view) check_.output(name, *view, sum_type(dtype), *shape);
    return view;
  };

  const GradientShapes shapes = gradient_shapes();
  Differentials result{
      .out = input("out", inputs.out, dtype, out_shape_, Axes::head_row_column),
      .state =
          input("state", inputs.state, sum_type(dtype), concat(rows, {2}), Axes::head_row_column),
      .d_out = input("d_out", inputs.d_out, dtype, out_shape_, Axes::head_row_column),
      .d_lse = inputs.d_lse ? input("d_lse", *inputs.d_lse, sum_type(dtype), rows, Axes::head_row)
                            : Input(),
      .d_q = matrices("the gradient of q", gradients.q, dtype, shapes.q),
      .d_k = matrices("the gradient of k", gradients.k, key_dtype, shapes.k),
      .d_v = matrices("the gradient of v", gradients.v, key_dtype, shapes.v),
      .d_bias = sum("the gradient of bias", gradients.bias, bias_shape_),
      .d_sinks = sum("the gradient of sinks", gradients.sinks, sinks_shape_),
      .d_w = sum("the gradient of w", gradients.w, w_shape_),
      .d_relative_bias =
          sum("the gradient of relative_bias", gradients.relative_bias, relative_bias_shape_)};
  for (std::optional<View>* rows : {&result.d_w, &result.d_relative_bias}) {
    if (*rows) *rows = as_one_row(**rows);
  }
  return result;
}

}  // namespace regard
