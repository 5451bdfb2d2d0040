#include "regard/kv_cache.h"
#include "support/case.h"
#include "support/errors.h"
#include "support/files.h"

namespace regard::test {
namespace {

constexpr int64_t kept_keys[] = {70, 0, 5, 70};

KVCache windowed_cache(int64_t page_size, bool has_windows = true) {
  return KVCache({.layers = 4,
                  .kv_heads = 1,
                  .head_dim = 16,
                  .page_size = page_size,
                  .windows = {kept_keys, kept_keys + (has_windows ? 4 : 0)}});
}

/// Appends to each layer, and gives the outputs of the new tokens' attention.
Values windowed_step(KVCache& cache, int64_t sequence, const Tensor& x) {
  Values all;
  for (int64_t layer = 0; layer < 4; ++layer) {
    cache.append(sequence, x, x, layer);
    const Tensor q(DType::float32, concat({1}, x.shape()), x.values());
    const Tensor out(DType::float32, q.shape());
    AttentionOptions options{.causal = true};
    if (kept_keys[layer] > 0) options.window.left = kept_keys[layer] - 1;
    cache.attend({&sequence, 1}, q, out, layer, options);
    for (const double value : out.values()) all.push_back(value);
  }
  return all;
}

TEST(CacheWindows, GiveTheBitsOfAWholeCacheThroughForksCutsAndFiles) {
  const Folder folder;
  for (const int64_t page_size : {5, 16, 64, 100}) {
    Random random(page_size);
    KVCache caches[] = {windowed_cache(page_size), windowed_cache(page_size, false)};
    int64_t sequence = caches[0].new_sequence();
    caches[1].new_sequence();
    for (int step = 0; step < 30; ++step) {
      const int64_t before = caches[0].length(sequence);
      const Tensor x(DType::float32, {1, random.pick({1, 1, 3, 90}), 16},
                     [&] { return random.normal(); });
      ASSERT_TRUE(
          identical(windowed_step(caches[0], sequence, x), windowed_step(caches[1], sequence, x)));
      ASSERT_LE(caches[0].least_length(sequence), before);
      const int64_t action = random.between(0, 5);
      const int64_t old = sequence;
      for (KVCache& cache : caches) {
        if (action == 0) cache.truncate(old, before);
        if (action == 1) sequence = cache.fork(old);
        if (action != 2) continue;
        cache.save(folder / "cache");
        cache = KVCache::load(folder / "cache");
      }
    }
    EXPECT_LT(caches[0].bytes_used(), caches[1].bytes_used());
  }
}

TEST(CacheWindows, ALayerHoldsOnlyItsWindowAndRefusesWhatNeedsMore) {
  KVCache cache = windowed_cache(64);
  const int64_t sequence = cache.new_sequence();
  const Tensor x(DType::float32, {1, 32, 16});
  for (int step = 0; step < 20; ++step) windowed_step(cache, sequence, x);
  constexpr int64_t layer_page = int64_t{64} * 2 * 16 * 4;
  EXPECT_EQ(cache.bytes_used(), (2 + 10 + 1 + 2) * layer_page);

  const Tensor q(DType::float32, {1, 1, 1, 16});
  const auto refuses = [](const char* words, const auto& call) {
    return refusal(call).find(words) != std::string::npos;
  };
  EXPECT_TRUE(refuses("has freed", [&] { cache.attend({&sequence, 1}, q, q); }));
  EXPECT_TRUE(refuses("has freed", [&] { cache.read(sequence, x, x); }));
  EXPECT_TRUE(refuses("have freed", [&] { cache.evict(sequence, {.recent = 8}); }));
  EXPECT_TRUE(refuses("at least 581", [&] { cache.truncate(sequence, 580); }));
  cache.truncate(sequence, 0);
  EXPECT_EQ(cache.bytes_used(), 0);
  windowed_step(cache, sequence, x);
}

}  // namespace
}  // namespace regard::test
