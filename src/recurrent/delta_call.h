// A call of the delta rule whose arguments have been checked.
#pragma once

#include "attention/operand.h"
#include "base/errors.h"
#include "regard/delta_rule.h"

namespace regard {

/// Its arrays are addressed by sequence, head, token and column.
struct DeltaCall {
  struct Arguments {
    ConstView q, k, v, g, beta;
  };

  /// One sequence's tokens.
  struct Span {
    int64_t sequence;
    int64_t first;
    int64_t length;
  };

  struct Results {
    Output out, final_state;
  };

  struct Gradients {
    Input d_out, d_final_state;
    Output q, k, v, g, beta, initial_state;
  };

  DeltaCall(const Arguments& arguments, const DeltaRuleOptions& options);

  Results results(const View& out, const std::optional<View>& final_state) const;
  Gradients gradients(const DeltaRuleBackwardInputs& inputs,
                      const DeltaRuleGradients& wanted) const;

  Dims state_shape() const { return {batch[0], heads, head_dim, value_dim}; }
  int64_t group() const { return heads / key_heads; }
  Span span(int64_t sequence) const;
  int64_t longest() const;
  /// Where the rows begin that belong to no sequence.
  int64_t covered() const { return offsets ? offsets.integer(batch[0], batch) : tokens; }

  template <class Byte>
  Slice<Byte> rows(const Operand<Byte>& array, const Span& span) const {
    return array.slice(span.sequence, batch, span.first);
  }

  Checker check{"gated_delta_rule"};
  DType dtype;
  Dims key_shape, value_shape;
  Dims batch;  // (sequences,)
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int head_dim = 0;
  int value_dim = 0;
  double scale = 1;
  bool normalize;
  Input q, k, v, g, beta, initial_state, offsets;

 private:
  void set_sizes(const Arguments& arguments);
  void set_offsets(const ConstView& given);
  /// Refuses a view that is not of floating type and of this shape.
  Input input(Checker::Name name, const ConstView& view, const Dims& shape,
              bool tokens_first = true) const;
  Output output(Checker::Name name, const std::optional<View>& view, const Dims& shape,
                bool tokens_first = true) const;
};

void delta_forward(const DeltaCall& call, const DeltaCall::Results& results, Executor& executor);
void delta_backward(const DeltaCall& call, const DeltaCall::Gradients& gradients,
                    Executor& executor);

}  // namespace regard
