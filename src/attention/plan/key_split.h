// Cutting long ranges of keys into tasks, where the queries alone would leave workers idle.
#pragma once

#include <atomic>
#include <span>

#include "attention/mask/classifier.h"
#include "attention/plan/plan.h"
#include "base/scratch.h"

namespace regard {

/// The plan's tasks, with each block that is too large a share of the whole call replaced by one
/// task for each chunk of its keys. Those leave their results here, and the last to end merges
/// them.
class KeySplit {
 public:
  /// A block that is split.
  struct Heavy {
    int64_t task;        // In the plan.
    int64_t first_part;  // Among the parts of all heavy blocks.
    int64_t parts;
    int64_t offset;  // Of its results.
    int64_t part_bytes;
    std::atomic<int64_t> unfinished;
  };

  /// A part's result takes `result_bytes(block)`. With an empty arena this only measures.
  KeySplit(const Problem& problem, const Plan& plan, const Classifier& classifier, int workers,
           int64_t (*result_bytes)(const Problem&, const QueryBlock&), Arena& arena);

  /// With no more rows than this for each KV head, the parts' results take a small fraction of the
  /// memory that their keys do.
  static bool may_split(const Problem& problem, const Sequence& sequence) {
    return sequence.query_len * problem.group() <= 256;
  }

  int64_t tasks() const { return plan_.tasks() + parts_; }
  QueryBlock block(int64_t task) const;

  /// The block that this task is a part of, or null.
  Heavy* whole_of(int64_t task) const;
  int64_t part_of(const Heavy& whole, int64_t task) const {
    return task - plan_.tasks() - whole.first_part;
  }
  std::byte* result(const Heavy& whole, int64_t part) const {
    return results_ + whole.offset + part * whole.part_bytes;
  }

 private:
  template <class Visit>
  void for_each_heavy_block(const Visit& visit) const;
  double cost(const Sequence& sequence) const;
  bool is_heavy(const QueryBlock& block) const;

  const Problem& problem_;
  const Plan& plan_;
  Classifier classifier_;
  double largest_cost_ = infinity<double>;  // Of a block that stays whole.
  int64_t parts_ = 0;
  std::span<Heavy> heavy_;
  std::byte* results_ = nullptr;
};

}  // namespace regard
