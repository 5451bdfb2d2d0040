// Linear attention by the gated delta rule. docs/linear-attention.md defines it.
#pragma once

#include <optional>

#include "regard/executor.h"
#include "regard/export.h"
#include "regard/view.h"

namespace regard {

/// Set these by name: later releases may add fields between them.
struct DeltaRuleOptions {
  /// Multiplies the output. The default is 1/√D.
  std::optional<double> scale{};
  /// (B, H, D, Dv), of any floating type. The default is 0.
  std::optional<ConstView> initial_state{};
  /// Divides each query and key x by √(x·x + 1e-6) first.
  bool normalize = false;
  /// Integers (N + 1,) that cut a batch of one into N sequences, each with a state of its own.
  std::optional<ConstView> offsets{};
  /// Receives the state after the last token, in float32, or float64 for float64 inputs. It may be
  /// the very view of `initial_state`.
  std::optional<View> final_state{};
  /// Null stands for `default_executor()`.
  Executor* executor = nullptr;
};

/// q and k (B, L, Hk, D), v (B, L, H, Dv), g and beta (B, L, H) -> out (B, L, H, Dv). Hk divides H.
/// g is the log of the decay. q, k, v and out share a type.
/// Throws std::invalid_argument, before writing anything, if an argument is wrong.
REGARD_API void gated_delta_rule(const ConstView& q, const ConstView& k, const ConstView& v,
                                 const ConstView& g, const ConstView& beta, const View& out,
                                 const DeltaRuleOptions& options = {});

/// The loss's gradients with respect to the results.
struct DeltaRuleBackwardInputs {
  ConstView d_out;
  std::optional<ConstView> d_final_state{};
};

/// Where to write the gradients, each shaped as its input and of any floating type.
struct DeltaRuleGradients {
  std::optional<View> q{};
  std::optional<View> k{};
  std::optional<View> v{};
  std::optional<View> g{};
  std::optional<View> beta{};
  std::optional<View> initial_state{};
};

/// It takes the arguments of the forward call, and ignores the option `final_state`.
REGARD_API void gated_delta_rule_backward(const ConstView& q, const ConstView& k,
                                          const ConstView& v, const ConstView& g,
                                          const ConstView& beta,
                                          const DeltaRuleBackwardInputs& inputs,
                                          const DeltaRuleGradients& gradients,
                                          const DeltaRuleOptions& options = {});

}  // namespace regard
