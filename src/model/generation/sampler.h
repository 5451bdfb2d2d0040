// Choosing a token from its logits.
#pragma once

#include <random>

#include "base/errors.h"
#include "base/shapes.h"
#include "regard/model.h"

namespace regard::model {

class Sampler {
 public:
  Sampler(const Checker& check, const GenerationOptions& options);

  /// Refuses logits that are NaN or infinite. Of equal tokens, the lowest counts as the likeliest.
  int64_t choose(std::span<const float> logits);

 private:
  /// Leaves the tokens that top-k and top-p allow in `kept_`, and returns their mass.
  double keep_likeliest(double total);

  Checker check_;
  double temperature_;
  int64_t top_k_;
  double top_p_;
  std::mt19937_64 random_;
  std::vector<float> masses_;  // Probabilities, but for a common factor.
  std::vector<int> kept_;
};

}  // namespace regard::model
