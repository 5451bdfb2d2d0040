// Choosing a token from its logits.
#pragma once

#include <random>

#include "base/errors.h"
#include "base/shapes.h"
#include "regard/engine.h"

namespace regard::model {

/// Arrays as long as the vocabulary, which requests use in turn.
struct SamplingScratch {
  std::vector<float> masses;  // Probabilities, but for a common factor.
  std::vector<int> kept;
  std::vector<float> unchanged;  // The model's own logits.
  std::vector<std::uint32_t> allowed;
};

class Sampler {
 public:
  Sampler(const Checker& check, const RequestOptions& options);

  /// Refuses logits that are NaN or infinite. Of equal tokens, the lowest counts as the likeliest.
  /// Each token takes one random number, so that drafts do not move the stream.
  int64_t choose(std::span<const float> logits, SamplingScratch& scratch);

 private:
  /// Leaves the tokens that top-k, top-p and min-p allow in `kept`, and returns their mass.
  double keep_likeliest(double total, const std::vector<float>& masses,
                        std::vector<int>& kept) const;

  Checker check_;
  double temperature_;
  int64_t top_k_;
  double top_p_;
  double min_p_;
  std::mt19937_64 random_;
};

/// That of `token`, and then those of the `count` likeliest.
std::vector<TokenLogprob> log_probabilities(std::span<const float> logits, int64_t token,
                                            int64_t count);

}  // namespace regard::model
