#include "model/generation/sampler.h"

#include <cmath>

#include "base/os/float_mode.h"
#include "cpu/path.h"

namespace regard::model {

Sampler::Sampler(const Checker& check, const GenerationOptions& options)
    : check_(check),
      temperature_(options.temperature),
      top_k_(options.top_k.value_or(INT64_MAX)),
      top_p_(options.top_p),
      random_(options.seed ? *options.seed : std::random_device()()) {
  check.between("temperature", temperature_, 0, 1e30);
  check.between("top_p", top_p_, 0, 1);
  if (top_k_ < 1) check.refuse("top_k is ", top_k_, ", expected at least 1");
}

double Sampler::keep_likeliest(double total) {
  const auto likelier = [&](int a, int b) {
    return masses_[a] != masses_[b] ? masses_[a] > masses_[b] : a < b;
  };
  // Tokens below this have less than 1 - p together, so they need not be sorted.
  const bool cuts_by_count = top_k_ < std::ssize(masses_);
  const double negligible =
      top_p_ < 1 && !cuts_by_count
          ? std::min((1 - top_p_) * total / static_cast<double>(masses_.size()), 1.0)
          : 0;
  kept_.clear();
  for (int token = 0; token < std::ssize(masses_); ++token) {
    if (masses_[token] > 0 && masses_[token] >= negligible) kept_.push_back(token);
  }
  if (cuts_by_count) {
    const int64_t count = std::min(top_k_, std::ssize(kept_));
    std::ranges::partial_sort(kept_, kept_.begin() + count, likelier);
    kept_.resize(count);
    total = 0;
    for (const int token : kept_) total += masses_[token];
  } else if (top_p_ < 1) {
    std::ranges::sort(kept_, likelier);
  }
  double sum = 0;
  std::size_t count = 0;
  do {
    sum += masses_[kept_[count++]];
  } while (count < kept_.size() && (top_p_ == 1 || sum < top_p_ * total));
  kept_.resize(count);
  return sum;
}

int64_t Sampler::choose(std::span<const float> logits) {
  const KernelFloatMode mode;
  masses_.resize(logits.size());
  const bool greedy = temperature_ == 0;
  const auto scale = static_cast<float>(greedy ? 1 : std::min(1 / temperature_, 1e30));
  const auto [max, total] = cpu::active_path().base().layers->exponentiate(
      logits.data(), static_cast<int>(logits.size()), scale, masses_.data());
  if (!std::isfinite(total)) {
    check_.refuse(
        "the model gave logits that are NaN or infinite, expected numbers. If its cache is "
        "float16, that may have overflowed");
  }
  if (greedy) return std::ranges::find(logits, max) - logits.begin();

  double left = keep_likeliest(total) * static_cast<double>(random_() >> 11) * 0x1p-53;
  for (const int token : kept_) {
    left -= masses_[token];
    if (left < 0) return token;
  }
  return kept_.back();
}

}  // namespace regard::model
