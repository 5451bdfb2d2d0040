// The checks of a call's arguments. Nothing below this validates again.
#pragma once

#include "attention/problem.h"
#include "base/errors.h"
#include "regard/attention.h"

namespace regard {

struct Offsets {
  ConstView queries;
  ConstView keys;
};

/// Turns arguments into a Problem, or throws. Inputs come first, so that a caller can allocate the
/// outputs once it knows that the call is sound.
class Call {
 public:
  /// `offsets` is null for a dense batch.
  Call(const Checker& check, const ConstView& q, const ConstView& k, const ConstView& v,
       const Offsets* offsets, const AttentionOptions& options);

  const Dims& out_shape() const { return out_shape_; }

  void set_outputs(const View& out, const std::optional<View>& lse,
                   const std::optional<View>& state);

  const Problem& problem() const { return problem_; }

 private:
  using Name = Checker::Name;

  void check_types(const ConstView& q, const ConstView& k, const ConstView& v) const;
  void set_sizes(const ConstView& q, const ConstView& k, const ConstView& v);
  void set_dense(const ConstView& q, const ConstView& k, const ConstView& v);
  void set_packed(const ConstView& q, const ConstView& k, const ConstView& v,
                  const Offsets& offsets);
  Input offsets(Name name, const ConstView& view, int64_t tokens) const;

  void set_scoring(const AttentionOptions& options);
  void set_positions(const AttentionOptions& options);
  void set_masks(const AttentionOptions& options);
  Input per_sequence(Name name, const ConstView& view, int64_t low, int64_t high) const;
  Input per_head(Name name, const std::optional<ConstView>& view) const;
  Input per_score(Name name, const ConstView& view) const;
  Output output(Name name, const View& view, DType dtype, const Dims& shape, Axes axes) const;

  Checker check_;
  Problem problem_;
  Dims out_shape_;
};

}  // namespace regard
