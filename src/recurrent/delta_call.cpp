#include "recurrent/delta_call.h"

#include <cmath>

#include "base/limits.h"
#include "base/threads/parallel.h"

namespace regard {

DeltaCall::DeltaCall(const Arguments& arguments, const DeltaRuleOptions& options)
    : dtype(arguments.q.dtype()),
      key_shape(arguments.q.shape()),
      value_shape(arguments.v.shape()),
      normalize(options.normalize) {
  set_sizes(arguments);
  if (options.offsets) set_offsets(*options.offsets);
  q = input("q", arguments.q, key_shape);
  k = input("k", arguments.k, key_shape);
  v = input("v", arguments.v, value_shape);
  check.type("k", arguments.k, dtype);
  check.type("v", arguments.v, dtype);
  g = input("g", arguments.g, drop_last(value_shape, 1));
  beta = input("beta", arguments.beta, drop_last(value_shape, 1));
  check.well_formed("the state", ConstView(this, sum_type(dtype), state_shape()));
  if (options.initial_state) {
    initial_state = input("initial_state", *options.initial_state, state_shape(), false);
  }
  const KernelFloatMode mode;
  scale = options.scale.value_or(1 / std::sqrt(head_dim));
  check.between("scale", scale, -1e38, 1e38);
}

void DeltaCall::set_sizes(const Arguments& arguments) {
  check.well_formed("q", arguments.q);
  check.well_formed("v", arguments.v);
  if (key_shape.size() != 4) check.refuse("q has shape ", key_shape, ", expected (B, L, Hk, D)");
  if (value_shape.size() != 4 || drop_last(value_shape, 2) != drop_last(key_shape, 2)) {
    check.refuse("v has shape ", value_shape, ", expected (", key_shape[0], ", ", key_shape[1],
                 ", H, Dv) like q");
  }
  batch = {key_shape[0]};
  tokens = key_shape[1];
  key_heads = key_shape[2];
  heads = value_shape[2];
  check.in_range("the length of q", tokens, 0, max_length);
  check.in_range("the head count of v", heads, 1, max_length);
  check.in_range("the head size of q", key_shape[3], 1, max_head_dim);
  check.in_range("the head size of v", value_shape[3], 1, max_head_dim);
  if (key_heads == 0 || heads % key_heads != 0) {
    check.refuse("q has ", key_heads, " heads, expected a divisor of the ", heads, " heads of v");
  }
  head_dim = static_cast<int>(key_shape[3]);
  value_dim = static_cast<int>(value_shape[3]);
}

void DeltaCall::set_offsets(const ConstView& given) {
  if (batch[0] != 1) {
    check.refuse("q has a batch of ", batch[0], ", expected 1 with offsets");
  }
  if (given.rank() != 1 || given.shape()[0] < 1) {
    check.refuse("offsets has shape ", given.shape(), ", expected (sequences + 1,)");
  }
  check.offsets("offsets", given, tokens);
  batch = {given.shape()[0] - 1};
  offsets = Input(given, batch, Axes::none);
}

Input DeltaCall::input(Checker::Name name, const ConstView& view, const Dims& shape,
                       bool tokens_first) const {
  check.well_formed(name, view);
  check.floating(name, view);
  check.shape(name, view, shape);
  return {tokens_first ? view.transposed(1, 2) : view, batch, static_cast<Axes>(view.rank() - 1)};
}

Output DeltaCall::output(Checker::Name name, const std::optional<View>& view, const Dims& shape,
                         bool tokens_first) const {
  if (!view) return {};
  check.output(name, *view, view->dtype(), shape);
  check.floating(name, *view);
  return {tokens_first ? view->transposed(1, 2) : *view, batch,
          static_cast<Axes>(view->rank() - 1)};
}

DeltaCall::Results DeltaCall::results(const View& out,
                                      const std::optional<View>& final_state) const {
  const Results checked{.out = output("out", out, value_shape),
                        .final_state = output("final_state", final_state, state_shape(), false)};
  check.type("out", out, dtype);
  if (final_state) check.type("final_state", *final_state, sum_type(dtype));
  return checked;
}

DeltaCall::Gradients DeltaCall::gradients(const DeltaRuleBackwardInputs& inputs,
                                          const DeltaRuleGradients& wanted) const {
  const Dims gates = drop_last(value_shape, 1);
  return {.d_out = input("d_out", inputs.d_out, value_shape),
          .d_final_state = inputs.d_final_state
                               ? input("d_final_state", *inputs.d_final_state, state_shape(), false)
                               : Input(),
          .q = output("the gradient of q", wanted.q, key_shape),
          .k = output("the gradient of k", wanted.k, key_shape),
          .v = output("the gradient of v", wanted.v, value_shape),
          .g = output("the gradient of g", wanted.g, gates),
          .beta = output("the gradient of beta", wanted.beta, gates),
          .initial_state =
              output("the gradient of initial_state", wanted.initial_state, state_shape(), false)};
}

DeltaCall::Span DeltaCall::span(int64_t sequence) const {
  if (!offsets) return {sequence, 0, tokens};
  const int64_t first = offsets.integer(sequence, batch);
  return {sequence, first, offsets.integer(sequence + 1, batch) - first};
}

int64_t DeltaCall::longest() const {
  int64_t most = 0;
  for (int64_t sequence = 0; sequence < batch[0]; ++sequence) {
    most = std::max(most, span(sequence).length);
  }
  return most;
}

void gated_delta_rule(const ConstView& q, const ConstView& k, const ConstView& v,
                      const ConstView& g, const ConstView& beta, const View& out,
                      const DeltaRuleOptions& options) {
  const DeltaCall call({q, k, v, g, beta}, options);
  delta_forward(call, call.results(out, options.final_state),
                executor_or_default(options.executor));
}

void gated_delta_rule_backward(const ConstView& q, const ConstView& k, const ConstView& v,
                               const ConstView& g, const ConstView& beta,
                               const DeltaRuleBackwardInputs& inputs,
                               const DeltaRuleGradients& gradients,
                               const DeltaRuleOptions& options) {
  const DeltaCall call({q, k, v, g, beta}, options);
  delta_backward(call, call.gradients(inputs, gradients), executor_or_default(options.executor));
}

}  // namespace regard
