// The checks of the arguments that only derivatives have.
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

Input Call::like_out(Name name, const ConstView& view) const {
  check_.input(name, view, problem_.q.first().dtype, out_shape_);
  return {problem_.packed() ? view.transposed(0, 1) : view, problem_.batch, Axes::head_row_column};
}

Input Call::like_rows(Name name, const ConstView& view, const Dims& last) const {
  check_.input(name, view, sum_type(problem_.q.first().dtype),
               concat(drop_last(out_shape_, 1), last));
  return {problem_.packed() ? view.transposed(0, 1) : view, problem_.batch,
          last.size() == 0 ? Axes::head_row : Axes::head_row_column};
}

void Call::check_exact() const {
  if (problem_.precision != Precision::exact)
    check_.refuse("precision is int8, expected exact: rounding has no gradients");
}

void Call::check_direction(const Call& direction) const {
  check_exact();
  const Problem& own = problem_;
  const Problem& moved = direction.problem_;
  if (!check_.on_host() || own.w || own.program != nullptr || own.tolerance > 0) {
    check_.refuse(
        "a tangent was given, expected none on a GPU, or with additive scores, a score_mod or a "
        "tolerance");
  }
  if (direction.out_shape_ != out_shape_ || direction.gradient_shapes().k != gradient_shapes().k ||
      moved.q.first().dtype != own.q.first().dtype ||
      moved.k.first().dtype != own.k.first().dtype || (moved.sinks && !own.sinks)) {
    check_.refuse("the tangents differ from their inputs, expected the same shapes and types");
  }
}

Direction Call::along(const Call& direction, const ConstView& out_tangent,
                      const ConstView& lse_tangent) const {
  check_direction(direction);
  return {.inputs = direction.problem_,
          .out = like_out("the tangent of out", out_tangent),
          .lse = like_rows("the tangent of lse", lse_tangent)};
}

Differentials Call::differentials(const BackwardInputs& inputs, const Gradients& gradients) const {
  check_exact();
  if (problem_.tolerance > 0) {
    check_.refuse("tolerance is ", problem_.tolerance, ", expected 0: skipping has no gradients");
  }
  const DType dtype = problem_.q.first().dtype;
  const DType key_dtype = problem_.k.first().dtype;
  if (gradients.alibi_slopes && !check_.on_host()) {
    check_.refuse("the gradient of alibi_slopes was asked for, expected none on a GPU");
  }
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
  Differentials result{.out = like_out("out", inputs.out),
                       .state = like_rows("state", inputs.state, {2}),
                       .d_out = like_out("d_out", inputs.d_out),
                       .d_lse = inputs.d_lse ? like_rows("d_lse", *inputs.d_lse) : Input(),
                       .d_q = matrices("the gradient of q", gradients.q, dtype, shapes.q),
                       .d_k = matrices("the gradient of k", gradients.k, key_dtype, shapes.k),
                       .d_v = matrices("the gradient of v", gradients.v, key_dtype, shapes.v),
                       .d_bias = sum("the gradient of bias", gradients.bias, bias_shape_),
                       .d_sinks = sum("the gradient of sinks", gradients.sinks, sinks_shape_),
                       .d_alibi_slopes = sum("the gradient of alibi_slopes", gradients.alibi_slopes,
                                             alibi_slopes_shape_),
                       .d_w = sum("the gradient of w", gradients.w, w_shape_),
                       .d_relative_bias = sum("the gradient of relative_bias",
                                              gradients.relative_bias, relative_bias_shape_)};
  for (std::optional<View>* rows : {&result.d_w, &result.d_relative_bias}) {
    if (*rows) *rows = as_one_row(**rows);
  }
  return result;
}

}  // namespace regard
