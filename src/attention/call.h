// The checks of a call's arguments. Nothing below this validates again.
#pragma once

#include "attention/differentials.h"
#include "attention/problem.h"
#include "base/errors.h"
#include "regard/attention.h"
#include "regard/backward.h"

namespace regard {

struct Arguments {
  ConstView q, k, v;
  std::optional<ConstView> q_offsets{}, k_offsets{};  // For a packed batch.
  std::optional<ConstView> w{};                       // For additive scores.
  // In place of `k_offsets`. k and v are then checked already, and give the layout of one page.
  const PageTable* pages = nullptr;
  bool invariant = false;  // See Problem. It is for float32 queries over a cache.
  const Program* program = nullptr;
};

/// Turns arguments into a Problem, or throws. Inputs come first, so that a caller can allocate the
/// outputs once it knows that the call is sound.
class Call {
 public:
  struct GradientShapes {
    Dims q, k, v;
  };

  Call(const Checker& check, const Arguments& arguments, const AttentionOptions& options);

  const Dims& out_shape() const { return out_shape_; }
  GradientShapes gradient_shapes() const;

  Differentials differentials(const BackwardInputs& inputs, const Gradients& gradients) const;
  void set_outputs(const View& out, const std::optional<View>& lse,
                   const std::optional<View>& state);

  const Problem& problem() const { return problem_; }
  /// The executor must work where the views are.
  void forward(Executor& executor) const;
  void backward(const Differentials& differentials, Executor& executor) const;

  /// `direction` is a call with tangents in place of this one's inputs. Those of the results go to
  /// its outputs.
  void tangent(const Call& direction, const ConstView& out, const ConstView& state,
               Executor& executor) const;
  /// For a second derivative, from what `tangent` gave.
  Direction along(const Call& direction, const ConstView& out_tangent,
                  const ConstView& lse_tangent) const;

  using Name = Checker::Name;
  /// Checks of an option that is an array: integers for each sequence, numbers that broadcast to
  /// (..., H), and anything that broadcasts to (..., H, Lq, Lk).
  Input per_sequence(Name name, const ConstView& view, int64_t low, int64_t high) const;
  Input per_head(Name name, const std::optional<ConstView>& view) const;
  Input per_score(Name name, const ConstView& view) const;
  /// Numbers that broadcast to (..., H, their own last axis).
  Input rows_per_head(Name name, const ConstView& view, Name meaning) const;
  const Checker& check() const { return check_; }

 private:
  void check_types(const ConstView& q, const ConstView& k, const ConstView& v) const;
  void set_sizes(const ConstView& q, const ConstView& k, const ConstView& v);
  void set_dense(const ConstView& q, const ConstView& k, const ConstView& v);
  void set_packed(const Arguments& arguments);
  void set_paged(const Arguments& arguments);
  ConstView heads_first(Name name, const ConstView& view) const;
  Input offsets(Name name, const ConstView& view, int64_t tokens) const;

  void set_scoring(const AttentionOptions& options);
  void set_additive(const ConstView& w, const AttentionOptions& options);
  void set_dropout(const AttentionOptions& options);
  void set_tolerance(const AttentionOptions& options);
  void set_blocks(const BlockMask& blocks);
  void set_positions(const AttentionOptions& options);
  void set_masks(const AttentionOptions& options);
  void set_program(const Program& program);
  void check_exact() const;
  void check_direction(const Call& direction) const;
  /// An input that has the shape of the output, or of its rows and then `last`.
  Input like_out(Name name, const ConstView& view) const;
  Input like_rows(Name name, const ConstView& view, const Dims& last = {}) const;
  Output output(Name name, const View& view, DType dtype, const Dims& shape, Axes axes) const;
  Dims gradient_shape(int64_t heads, int64_t length, int64_t width) const;

  Checker check_;
  Problem problem_;
  Dims out_shape_;
  std::optional<Dims> bias_shape_, sinks_shape_, alibi_slopes_shape_, w_shape_,
      relative_bias_shape_;
};

void check_tolerance(const Checker& check, double tolerance);

/// Checks a call and runs it.
void run_forward(const Checker& check, const Arguments& arguments, const View& out,
                 const AttentionOptions& options);

}  // namespace regard
