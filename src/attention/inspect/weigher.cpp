#include "attention/inspect/weigher.h"

namespace regard {

Inspected::Inspected(const Checker& check, const ConstView& q, const ConstView& k,
                     const AttentionOptions& options)
    : check(check) {
  if (options.dropout != 0 || options.tolerance != 0 || options.lse || options.state) {
    check.refuse("dropout, tolerance, lse or state is given, expected none of them");
  }
  if (options.precision != Precision::exact) check.refuse("precision is int8, expected exact");
  const Call call(check, {.q = q, .k = k, .v = k}, options);
  problem = call.problem();
  group = problem.heads == 0 ? 1 : problem.group();
  problem.kv_heads = problem.heads;
  heads = drop_last(call.out_shape(), 2);
  dtype = sum_type(q.dtype());
}

Output Inspected::result(Checker::Name name, const View& view, DType type,
                         const Dims& inner) const {
  check.output(name, view, type, concat(heads, inner));
  return {view, problem.batch, inner.size() == 1 ? Axes::head_row : Axes::head_row_column};
}

}  // namespace regard
