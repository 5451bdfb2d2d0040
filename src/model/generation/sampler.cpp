#include "model/generation/sampler.h"

#include <cmath>
#include <ranges>

#include "base/os/float_mode.h"
#include "cpu/path.h"

namespace regard::model {

Sampler::Sampler(const Checker& check, const RequestOptions& options)
    : check_(check),
      temperature_(options.temperature),
      top_k_(options.top_k.value_or(INT64_MAX)),
      top_p_(options.top_p),
      min_p_(options.min_p),
      random_(options.seed ? *options.seed : std::random_device()()) {
  check.between("temperature", temperature_, 0, 1e30);
  check.between("top_p", top_p_, 0, 1);
  check.between("min_p", min_p_, 0, 1);
  if (top_k_ < 1) check.refuse("top_k is ", top_k_, ", expected at least 1");
}

double Sampler::keep_likeliest(double total, const std::vector<float>& masses,
                               std::vector<int>& kept) const {
  const auto likelier = [&](int a, int b) {
    return masses[a] != masses[b] ? masses[a] > masses[b] : a < b;
  };
  // Tokens below this have less than 1 - p together, so they need not be sorted.
  const bool cuts_by_count = top_k_ < std::ssize(masses);
  const double negligible =
      top_p_ < 1 && !cuts_by_count
          ? std::min((1 - top_p_) * total / static_cast<double>(masses.size()), 1.0)
          : 0;
  kept.clear();
  for (int token = 0; token < std::ssize(masses); ++token) {
    if (masses[token] > 0 && masses[token] >= negligible) kept.push_back(token);
  }
  if (cuts_by_count) {
    const int64_t count = std::min<int64_t>(top_k_, std::ssize(kept));
    std::ranges::partial_sort(kept, kept.begin() + count, likelier);
    kept.resize(count);
    total = 0;
    for (const int token : kept) total += masses[token];
  } else if (top_p_ < 1) {
    std::ranges::sort(kept, likelier);
  }
  double sum = 0;
  std::size_t count = 0;
  do {
    sum += masses[kept[count++]];
  } while (count < kept.size() && (top_p_ == 1 || sum < top_p_ * total));
  kept.resize(count);
  if (min_p_ == 0) return sum;
  std::erase_if(kept, [&](int token) { return masses[token] < min_p_; });  // The likeliest has 1.
  sum = 0;
  for (const int token : kept) sum += masses[token];
  return sum;
}

int64_t Sampler::choose(std::span<const float> logits, SamplingScratch& scratch) {
  const KernelFloatMode mode;
  std::vector<float>& masses = scratch.masses;
  std::vector<int>& kept = scratch.kept;
  masses.resize(logits.size());
  const bool greedy = temperature_ == 0;
  const auto scale = static_cast<float>(greedy ? 1 : std::min(1 / temperature_, 1e30));
  const auto [max, total] = cpu::active_path().base().layers->exponentiate(
      logits.data(), static_cast<int>(logits.size()), scale, greedy ? nullptr : masses.data());
  if (!std::isfinite(total)) {
    check_.refuse(
        "the model gave logits that are NaN or infinite, expected numbers. If its cache is "
        "float16, that may have overflowed");
  }
  if (greedy) return std::ranges::find(logits, max) - logits.begin();

  double left =
      keep_likeliest(total, masses, kept) * static_cast<double>(random_() >> 11) * 0x1p-53;
  for (const int token : kept) {
    left -= masses[token];
    if (left < 0) return token;
  }
  return kept.back();
}

std::vector<TokenLogprob> log_probabilities(std::span<const float> logits, int64_t token,
                                            int64_t count) {
  const KernelFloatMode mode;
  const auto width = static_cast<int>(logits.size());
  const auto [max, total] =
      cpu::active_path().base().layers->exponentiate(logits.data(), width, 1, nullptr);
  std::vector<int> tokens(1 + std::min<int64_t>(count, width), static_cast<int>(token));
  std::ranges::partial_sort_copy(
      std::views::iota(0, width), std::span(tokens).subspan(1),
      [&](int a, int b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
  std::vector<TokenLogprob> result;
  result.reserve(tokens.size());
  for (const int each : tokens)
    result.push_back({each, static_cast<float>(logits[each] - max - std::log(total))});
  return result;
}

}  // namespace regard::model
