#include "regard/attention.h"

#include "attention/accelerator.h"
#include "attention/backward/backward.h"
#include "attention/call.h"
#include "attention/forward/forward.h"
#include "attention/tangent/tangent.h"
#include "base/threads/parallel.h"
#include "regard/backward.h"

namespace regard {
namespace {

void run_backward(Checker::Name function, const Arguments& arguments, const BackwardInputs& inputs,
                  const Gradients& gradients, const AttentionOptions& options) {
  const Checker check = checker_for(function, arguments.w ? nullptr : options.executor);
  const Call call(check, arguments, options);
  call.backward(call.differentials(inputs, gradients), executor_or_default(options.executor));
}

}  // namespace

void Call::forward(Executor& executor) const {
  if (check_.on_host()) return regard::forward(problem_, executor);
  executor.accelerator()->forward(check_, problem_);
}

void Call::backward(const Differentials& differentials, Executor& executor) const {
  if (check_.on_host()) return regard::backward(problem_, differentials, executor);
  executor.accelerator()->backward(check_, problem_, differentials);
}

void Call::tangent(const Call& direction, const ConstView& out, const ConstView& state,
                   Executor& executor) const {
  check_direction(direction);
  regard::tangent(problem_, direction.problem_, like_out("out", out),
                  like_rows("state", state, {2}), executor);
}

void run_forward(const Checker& check, const Arguments& arguments, const View& out,
                 const AttentionOptions& options) {
  Call call(check, arguments, options);
  call.set_outputs(out, options.lse, options.state);
  call.forward(executor_or_default(options.executor));
}

void attention(const ConstView& q, const ConstView& k, const ConstView& v, const View& out,
               const AttentionOptions& options) {
  run_forward(checker_for("attention", options.executor), {.q = q, .k = k, .v = v}, out, options);
}

void attention_varlen(const ConstView& q, const ConstView& k, const ConstView& v,
                      const ConstView& q_offsets, const ConstView& k_offsets, const View& out,
                      const AttentionOptions& options) {
  run_forward(checker_for("attention_varlen", options.executor),
              {.q = q, .k = k, .v = v, .q_offsets = q_offsets, .k_offsets = k_offsets}, out,
              options);
}

void additive_attention(const ConstView& q, const ConstView& k, const ConstView& v,
                        const ConstView& w, const View& out, const AttentionOptions& options) {
  run_forward(Checker("additive_attention"), {.q = q, .k = k, .v = v, .w = w}, out, options);
}

void attention_backward(const ConstView& q, const ConstView& k, const ConstView& v,
                        const BackwardInputs& inputs, const Gradients& gradients,
                        const AttentionOptions& options) {
  run_backward("attention_backward", {.q = q, .k = k, .v = v}, inputs, gradients, options);
}

void attention_varlen_backward(const ConstView& q, const ConstView& k, const ConstView& v,
                               const ConstView& q_offsets, const ConstView& k_offsets,
                               const BackwardInputs& inputs, const Gradients& gradients,
                               const AttentionOptions& options) {
  run_backward("attention_varlen_backward",
               {.q = q, .k = k, .v = v, .q_offsets = q_offsets, .k_offsets = k_offsets}, inputs,
               gradients, options);
}

void additive_attention_backward(const ConstView& q, const ConstView& k, const ConstView& v,
                                 const ConstView& w, const BackwardInputs& inputs,
                                 const Gradients& gradients, const AttentionOptions& options) {
  run_backward("additive_attention_backward", {.q = q, .k = k, .v = v, .w = w}, inputs, gradients,
               options);
}

}  // namespace regard
