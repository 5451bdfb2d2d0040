// What attention does with its keys. docs/inspection.md describes it.
//
// These score and mask as `attention` does, and take its options but for dropout, `tolerance`,
// `lse` and `state`. Weights are float32, or float64 for float64 inputs. They sum to less than 1
// with a sink.
#pragma once

#include "regard/attention.h"

namespace regard {

/// out (..., H, R, C), with R ≤ Lq and C ≤ Lk. Query i falls in row ⌊i·R / Lq⌋, and key j in column
/// ⌊j·C / Lk⌋. A cell has the weight on its keys, averaged over its queries. So at (Lq, Lk) it is
/// the exact matrix.
REGARD_API void attention_weights(const ConstView& q, const ConstView& k, const View& out,
                                  const AttentionOptions& options = {});

/// The same with a row for each query in `rows`, which holds integers (R,).
REGARD_API void attention_weights(const ConstView& q, const ConstView& k, const ConstView& rows,
                                  const View& out, const AttentionOptions& options = {});

/// Give the views that you want filled, by name: later releases may add fields between them.
struct AttentionStats {
  /// (..., H, Lq): -Σ w·ln w over the keys.
  std::optional<View> entropy{};
  /// (..., H, Lq): the weighted mean of |position - key index|.
  std::optional<View> mean_distance{};
  /// (..., H, Lk): each key's weight, summed over the queries.
  std::optional<View> received{};

  /// (..., H, Lq, n), both or neither: the heaviest keys as int32, and their weights. Of equal keys
  /// the first comes first. Where fewer than n have any weight, the rest are -1 and 0.
  std::optional<View> top_keys{};
  std::optional<View> top_weights{};

  /// Both or neither: key indices that broadcast to (..., H, Lq, T), and the weights on them, of
  /// that shape. An index that no key has gets 0.
  std::optional<ConstView> targets{};
  std::optional<View> target_weights{};
};

/// Takes memory linear in the lengths.
REGARD_API void attention_stats(const ConstView& q, const ConstView& k, const AttentionStats& stats,
                                const AttentionOptions& options = {});

}  // namespace regard
