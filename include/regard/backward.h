// Gradients of attention. docs/training.md has an example.
#pragma once

#include <optional>

#include "regard/attention.h"
#include "regard/export.h"
#include "regard/view.h"

namespace regard {

/// What the forward call gave, and the loss's gradients with respect to that.
struct BackwardInputs {
  ConstView out;
  /// From the forward call's option `state`.
  ConstView state;
  ConstView d_out;
  /// Shaped and typed as the log-sum-exp. Leave it out if the loss does not use that.
  std::optional<ConstView> d_lse{};
};

/// Where to write the gradients. Those that are left out are not computed.
struct Gradients {
  /// Typed as the input, and shaped as the input with its leading axes broadcast to the output's.
  std::optional<View> q{};
  std::optional<View> k{};
  std::optional<View> v{};
  /// Shaped as the input, and so summed over the axes that broadcast. Typed as the log-sum-exp.
  std::optional<View> bias{};
  std::optional<View> sinks{};
  std::optional<View> w{};
  std::optional<View> relative_bias{};
  std::optional<View> alibi_slopes{};
};

/// Each takes the arguments and options of its forward call, the seed included. They ignore the
/// options `lse` and `state`.
REGARD_API void attention_backward(const ConstView& q, const ConstView& k, const ConstView& v,
                                   const BackwardInputs& inputs, const Gradients& gradients,
                                   const AttentionOptions& options = {});

REGARD_API void attention_varlen_backward(const ConstView& q, const ConstView& k,
                                          const ConstView& v, const ConstView& q_offsets,
                                          const ConstView& k_offsets, const BackwardInputs& inputs,
                                          const Gradients& gradients,
                                          const AttentionOptions& options = {});

REGARD_API void additive_attention_backward(const ConstView& q, const ConstView& k,
                                            const ConstView& v, const ConstView& w,
                                            const BackwardInputs& inputs,
                                            const Gradients& gradients,
                                            const AttentionOptions& options = {});

}  // namespace regard
