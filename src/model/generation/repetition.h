#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace regard::model {

/// Makes each token that has occurred less likely: its logit is divided by the penalty if it is
/// positive, and otherwise multiplied by it.
class RepetitionPenalty {
 public:
  RepetitionPenalty(float penalty, std::int64_t vocabulary)
      : penalty_(penalty), has_occurred_(penalty == 1 ? 0 : vocabulary) {}

  void count(std::int64_t token) {
    if (penalty_ == 1 || has_occurred_[token]) return;
    has_occurred_[token] = true;
    occurred_.push_back(token);
  }

  void apply(std::span<float> logits) const {
    for (const std::int64_t token : occurred_) {
      logits[token] = logits[token] > 0 ? logits[token] / penalty_ : logits[token] * penalty_;
    }
  }

 private:
  float penalty_;
  std::vector<bool> has_occurred_;
  std::vector<std::int64_t> occurred_;
};

}  // namespace regard::model
