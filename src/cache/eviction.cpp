#include "cache/eviction.h"

#include "base/limits.h"
#include "base/rotary.h"
#include "base/threads/parallel.h"
#include "cache/token_copy.h"

namespace regard {
namespace {

/// The cosines and then the sines that rotate a key back by `positions`.
std::vector<float> angles_back(const Checker& check, const EvictOptions& options, int64_t head_dim,
                               int64_t positions) {
  const Rotary& rotary = *options.rotary;
  check.between("the rotary base", rotary.base, 1, 1e30);
  const bool given = !rotary.frequencies.empty();
  const int64_t dims = options.dims.value_or(given ? 2 * std::ssize(rotary.frequencies) : head_dim);
  check.in_range("dims", dims, 2, head_dim);
  const int64_t pairs = dims / 2;
  if (dims % 2 != 0 || (given && pairs != std::ssize(rotary.frequencies))) {
    check.refuse("dims is ", dims, ", expected two for each frequency");
  }
  const std::vector<double> frequencies =
      given ? rotary.frequencies : rotary_frequencies(rotary.base, dims);
  for (const double each : frequencies) check.between("a rotary frequency", each, 0, 1e30);
  std::vector<float> angles(dims);
  fill_angles(static_cast<double>(-positions), frequencies, angles.data());
  return angles;
}

}  // namespace

int64_t evict_tokens(PageStore& store, int64_t id, const EvictOptions& options) {
  const Checker check("KVCache.evict");
  check.in_range("first", options.first, 0, max_length);
  check.in_range("recent", options.recent, 0, max_length);
  if (!options.rotary && (options.dims || options.interleaved)) {
    check.refuse("dims or interleaved is given, expected neither without rotary");
  }
  CachedSequence& sequence = store.find(check, id);
  PageStore::require_even(check, id, sequence);
  const KVCacheOptions& cache = store.options();
  const int64_t kept = options.first + options.recent;
  const int64_t gap = std::max<int64_t>(sequence.lengths[0] - kept, 0);
  const std::vector<float> angles =
      options.rotary ? angles_back(check, options, cache.head_dim, gap) : std::vector<float>();
  if (gap == 0) return 0;
  if (store.least_length(sequence) > 0)
    check.refuse("windows have freed some of its keys, expected a whole sequence");

  const auto& kernels = cpu::active_kernels<float>();
  const auto pairs = static_cast<int>(angles.size() / 2);
  const auto move_head = [&](int64_t task, int /*worker*/) {
    float row[max_head_dim];
    auto* const wide = reinterpret_cast<std::byte*>(row);
    const cpu::RowLayout wide_format{DType::float32, static_cast<int>(cache.head_dim),
                                     sizeof(float)};
    for (const Side side : both_sides) {
      const cpu::RowLayout& format = store.format(side);
      const auto at = [&](int64_t token) {
        return store.row(sequence, side, task / cache.kv_heads, task % cache.kv_heads, token);
      };
      for (int64_t token = options.first; token < kept; ++token) {
        if (side == Side::values || pairs == 0) {
          std::copy_n(at(token + gap), format.bytes(), at(token));
          continue;
        }
        copy_row(kernels, at(token + gap), format, wide, wide_format);
        rotate_row(angles.data(), pairs, options.interleaved, row);
        copy_row(kernels, wide, wide_format, at(token), format);
      }
    }
  };
  Executor& executor = executor_or_default(options.executor);
  const int64_t heads = cache.layers * cache.kv_heads;
  const int workers = workers_for_elements(executor, heads * options.recent * cache.head_dim);
  store.rewrite(check, sequence, std::nullopt, options.first, kept,
                [&] { run_tasks(executor, workers, heads, move_head); });
  store.truncate(sequence, kept);
  return gap;
}

}  // namespace regard
