#include "regard/attention.h"

#include "attention/accelerator.h"
#include "attention/backward/backward.h"
#include "attention/call.h"
#include "attention/forward/forward.h"
#include "base/threads/parallel.h"
#include "regard/backward.h"

namespace regard {
namespace {

void run_backward(Checker::Name function, const Arguments& arguments, const BackwardInputs& inputs,
                  const Gradients& gradients, const AttentionOptions& options) {
  const Checker check = checker_for(function, arguments.w ? nullptr : options.executor);
  const Call call(check, arguments, options);
  const Differentials differentials = call.differentials(inputs, gradients);
  Executor& executor = executor_or_default(options.executor);
  if (!check.on_host())
    return executor.accelerator()->backward(check, call.problem(), differentials);
  backward(call.problem(), differentials, executor);
}

}  // namespace

void run_forward(const Checker& check, const Arguments& arguments, const View& out,
                 const AttentionOptions& options) {
  Call call(check, arguments, options);
  call.set_outputs(out, options.lse, options.state);
  Executor& executor = executor_or_default(options.executor);
  if (!check.on_host()) return executor.accelerator()->forward(check, call.problem());
  forward(call.problem(), executor);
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
