// What a request adds to its logits, for its own reasons and for the tokens that have occurred.
#pragma once

#include <unordered_map>

#include "base/errors.h"
#include "base/shapes.h"
#include "regard/engine.h"

namespace regard::model {

class Penalties {
 public:
  /// `repetition` is the model's own penalty.
  Penalties(const Checker& check, const RequestOptions& options, float repetition,
            int64_t vocabulary)
      : bias_(options.logit_bias),
        repetition_(options.repetition_penalty.value_or(repetition)),
        presence_(options.presence_penalty),
        frequency_(options.frequency_penalty) {
    constexpr double most = 1e6;
    if (options.repetition_penalty) check.between("repetition_penalty", repetition_, 1e-6, most);
    check.between("presence_penalty", presence_, -most, most);
    check.between("frequency_penalty", frequency_, -most, most);
    for (const auto& [token, bias] : bias_) {
      check.in_range("a token in logit_bias", token, 0, vocabulary - 1);
      check.between("a value in logit_bias", bias, -most, most);
    }
  }

  void count_prompt(std::span<const int64_t> tokens) {
    if (repetition_ == 1) return;
    for (const int64_t token : tokens) times_made_.try_emplace(token, 0);
  }

  void count_made(int64_t token) {
    if (repetition_ != 1 || presence_ != 0 || frequency_ != 0) ++times_made_[token];
  }

  void apply(std::span<float> logits) const {
    for (const auto& [token, bias] : bias_) logits[token] += static_cast<float>(bias);
    const auto repetition = static_cast<float>(repetition_);
    for (const auto& [token, times] : times_made_) {
      float& logit = logits[token];
      logit = logit > 0 ? logit / repetition : logit * repetition;
      if (times > 0) logit -= static_cast<float>(presence_ + frequency_ * times);
    }
  }

 private:
  std::map<int64_t, double> bias_;
  double repetition_;
  double presence_;
  double frequency_;
  std::unordered_map<int64_t, int> times_made_;  // 0 for a token that only the prompt has.
};

}  // namespace regard::model
