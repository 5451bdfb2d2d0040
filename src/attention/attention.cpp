#include "regard/attention.h"

#include "attention/call.h"
#include "attention/forward.h"
#include "base/parallel.h"

namespace regard {

void attention(const ConstView& q, const ConstView& k, const ConstView& v, const View& out,
               const AttentionOptions& options) {
  Call call(Checker("attention"), q, k, v, nullptr, options);
  call.set_outputs(out, options.lse, options.state);
  forward(call.problem(), executor_or_default(options.executor));
}

void attention_varlen(const ConstView& q, const ConstView& k, const ConstView& v,
                      const ConstView& q_offsets, const ConstView& k_offsets, const View& out,
                      const AttentionOptions& options) {
  const Offsets offsets{.queries = q_offsets, .keys = k_offsets};
  Call call(Checker("attention_varlen"), q, k, v, &offsets, options);
  call.set_outputs(out, options.lse, options.state);
  forward(call.problem(), executor_or_default(options.executor));
}

}  // namespace regard
