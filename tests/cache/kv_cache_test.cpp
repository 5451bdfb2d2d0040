#include <atomic>
#include <cmath>
#include <limits>
#include <thread>

#include "support/bound.h"
#include "support/cache.h"
#include "support/errors.h"
#include "support/files.h"
#include "support/targets.h"

namespace regard::test {
namespace {

/// The dense call on what the cache holds.
Case dense_call(const KVCache& cache, int64_t sequence, const Tensor& q) {
  const Tokens tokens = read_all(cache, sequence);
  return {.q = q, .k = batch_of_one(tokens.k), .v = batch_of_one(tokens.v), .causal = true};
}

ON_EVERY_TARGET(CacheKernels);

TEST_P(CacheKernels, AttendsToWhatItStoresWithQueriesOfEveryType) {
  Random random(1);
  Threads threads(3);
  for (const DType stored : stored_types) {
    for (const int64_t head_dim : {32, 21}) {
      KVCache cache({.layers = 1, .kv_heads = 2, .head_dim = head_dim, .dtype = stored});
      const int64_t sequence = cache.new_sequence();
      extend(cache, sequence, light() ? 70 : 1100, random);
      for (const int64_t queries : {1, 17}) {
        const Tensor q(stored_types[random.between(0, 2)], {1, 4, queries, head_dim},
                       [&] { return random.normal(); });
        const Tensor out(q.dtype(), q.shape());
        const Tensor lse(DType::float32, {1, 4, queries});
        cache.attend(std::array{sequence}, q, out, 0,
                     {.causal = true, .lse = lse.view(), .executor = &threads});
        EXPECT_TRUE(matches_reference(dense_call(cache, sequence, q), {out.values(), lse.values()}))
            << " from " << static_cast<int>(stored);
      }
    }
  }
}

TEST_P(CacheKernels, ALongSequenceAmongShortOnesGetsTheBitsThatItGetsAlone) {
  Random random(2);
  KVCache cache({.layers = 1, .kv_heads = 2, .head_dim = 16, .dtype = DType::int8});
  std::vector<int64_t> sequences;
  for (const int64_t length : {3, light() ? 1100 : 5000, 0, 600}) {
    sequences.push_back(cache.new_sequence());
    extend(cache, sequences.back(), length, random);
  }
  const Tensor q(DType::float32, {4, 6, 1, 16}, [&] { return random.normal(); });
  const Tensor together(DType::float32, q.shape(), 77);
  const Tensor alone(DType::float32, q.shape());
  Threads threads(5);
  cache.attend(sequences, q, together, 0, {.executor = &threads});
  for (int index = 0; index < 4; ++index) {
    cache.attend(std::span(sequences).subspan(index, 1), q.narrowed(0, index, 1),
                 alone.narrowed(0, index, 1), 0, {.executor = &serial_executor()});
  }
  EXPECT_TRUE(identical(together.values(), alone.values()));
}

TEST_P(CacheKernels, Int8KeepsAnOutlierChannelToItsOwnGroup) {
  Random random(3);
  KVCache cache({.layers = 1, .kv_heads = 1, .head_dim = 40, .dtype = DType::int8});
  const Tokens tokens = make_tokens(cache, 20, [&] { return 2 * random.uniform() - 1; });
  tokens.k.narrowed(2, 17, 1).assign(Values(20, 200));
  const int64_t sequence = cache.new_sequence();
  cache.append(sequence, tokens.k, tokens.v);
  const Tokens back = read_all(cache, sequence);
  for (const auto& [first, count, largest] : {std::array{0, 16, 1}, {16, 16, 200}, {32, 8, 1}}) {
    EXPECT_TRUE(near(back.k.narrowed(2, first, count).values(),
                     tokens.k.narrowed(2, first, count).values(), largest / 253.9));
  }
  EXPECT_TRUE(near(back.v.values(), tokens.v.values(), 1 / 253.9));
}

TEST_P(CacheKernels, Int8HoldsTheExtremesAndPassesOnNaNOnlyWhereItIsVisible) {
  KVCache cache({.layers = 1, .kv_heads = 1, .head_dim = 16, .dtype = DType::int8});
  const Tokens tokens = make_tokens(cache, 3, 0.0);
  tokens.k.set({0, 0, 0}, std::numeric_limits<float>::max());
  tokens.k.set({0, 1, 0}, 1e-40);
  tokens.v.set({0, 0, 0}, 2);
  tokens.v.set({0, 2, 5}, std::numeric_limits<double>::infinity());
  const int64_t sequence = cache.new_sequence();
  cache.append(sequence, tokens.k, tokens.v);
  EXPECT_TRUE(near(read_all(cache, sequence).k.values(), tokens.k.values(), 1e36));
  for (const int64_t heads : {1, 20}) {
    const Tensor q(DType::float32, {1, heads, 3, 16});
    const Tensor out(DType::float32, q.shape());
    cache.attend(std::array{sequence}, q, out, 0, {.causal = true});
    EXPECT_TRUE(near(first_column(out.narrowed(1, 0, 1).values(), 16), {2, 1, nan}));
  }
}

class SmallCache : public testing::Test {
 protected:
  void SetUp() override {
    extend(cache, sequence, 5, random);
    cache.release(cache.fork(sequence));
    cache.fork(sequence);
    cache.save(folder / "before");
  }
  void TearDown() override {
    cache.save(folder / "after");
    EXPECT_EQ(contents(folder / "after"), contents(folder / "before"));
    EXPECT_EQ(cache.bytes_used(), 2 * page_bytes);
  }

  static constexpr int64_t page_bytes = int64_t{2} * 2 * 4 * (3 + 2) * 4;
  Folder folder;
  Random random{4};
  KVCache cache{{.layers = 2,
                 .kv_heads = 2,
                 .head_dim = 3,
                 .value_dim = 2,
                 .page_size = 4,
                 .max_bytes = 4 * page_bytes - 1}};
  int64_t sequence = cache.new_sequence();
  Tokens tokens = make_tokens(cache, 4, 1.0);
};

TEST_F(SmallCache, RefusesAnAppendPastItsLimit) {
  // One page is a copy of the shared one, and the other is new.
  EXPECT_EQ(
      refusal([&] { cache.append(sequence, tokens.k, tokens.v); }),
      "KVCache.append: the cache is full: writing 4 tokens needs 2 pages of 320 bytes, and 640 "
      "of max_bytes = 1279 are in use");
}

TEST_F(SmallCache, RefusesWrongIdsLayersAndLengths) {
  EXPECT_EQ(refusal([&] { cache.append(1, tokens.k, tokens.v); }),
            "KVCache.append: sequence is 1, which has been released, expected an id from "
            "new_sequence or fork");
  EXPECT_EQ(
      refusal([&] { cache.release(9); }),
      "KVCache.release: sequence is 9, which is unknown, expected an id from new_sequence or fork");
  EXPECT_EQ(refusal([&] { cache.length(sequence, 2); }),
            "KVCache.length: layer is 2, expected 0 to 1");
  EXPECT_EQ(refusal([&] { cache.truncate(sequence, 6); }),
            "KVCache.truncate: length is 6, expected 0 to the 5 tokens in layer 0");
  const Tokens six = make_tokens(cache, 6, 0.0);
  EXPECT_EQ(refusal([&] { cache.read(sequence, six.k, six.v); }),
            "KVCache.read: the length of k is 6, expected 0 to 5");
}

TEST_F(SmallCache, RefusesWrongShapes) {
  EXPECT_EQ(
      refusal([&] { cache.append(sequence, tokens.v, tokens.v); }),
      "KVCache.append: k has shape (2, 4, 2), expected (kv_heads, tokens, head_dim) = (2, n, 3)");
  EXPECT_EQ(refusal([&] { cache.append(sequence, tokens.k, tokens.v.narrowed(1, 0, 3)); }),
            "KVCache.append: v has shape (2, 3, 2), expected (2, 4, 2)");
  const Tensor q(DType::float32, {1, 3, 1, 3});
  EXPECT_EQ(refusal([&] { cache.attend(std::array{sequence}, q, q); }),
            "KVCache.attend: q has shape (1, 3, 1, 3), expected head size 3 and a multiple of the "
            "keys' 2 heads");
}

TEST(Cache, IsUnchangedIfTheExecutorThrows) {
  struct Failing final : Executor {
    int worker_count() const override { return 2; }
    void run(int /*workers*/, Job /*job*/, void* /*context*/) override {
      throw std::runtime_error("no threads");
    }
  } failing;
  Random random(5);
  KVCache cache({.layers = 1, .kv_heads = 1, .head_dim = 64});
  const int64_t parent = cache.new_sequence();
  extend(cache, parent, 10, random);
  const int64_t child = cache.fork(parent);
  const int64_t bytes = cache.bytes_used();
  const Tokens many = make_tokens(cache, 1000, 1.0);
  EXPECT_THROW(cache.append(child, many.k, many.v, 0, &failing), std::runtime_error);
  EXPECT_EQ(cache.bytes_used(), bytes);
  EXPECT_EQ(read_all(cache, child), read_all(cache, parent));
}

TEST(Cache, RefusesOptionsThatDescribeNoCache) {
  const auto make = [](const KVCacheOptions& options) {
    return refusal([&] { const KVCache cache(options); });
  };
  EXPECT_EQ(make({.kv_heads = 1, .head_dim = 1}), "KVCache: layers is 0, expected 1 to 4096");
  EXPECT_EQ(make({.layers = 1, .kv_heads = 1, .head_dim = 1, .dtype = DType::float64}),
            "KVCache: dtype is float64, expected float32, bfloat16, float16 or int8");
  EXPECT_EQ(make({.layers = 1, .kv_heads = 1, .head_dim = 1, .metadata = {{"key", "\xff"}}}),
            "KVCache: metadata[\"key\"] is not UTF-8, expected text");
}

TEST(Cache, ServesManyThreadsThatShareAPrefix) {
  const Folder folder;
  KVCache cache({.layers = 1, .kv_heads = 1, .head_dim = 16, .page_size = 4});
  const int64_t root = cache.new_sequence();
  const Tokens zeros = make_tokens(cache, 6, 0.0);
  cache.append(root, zeros.k, zeros.v);
  const int64_t bytes = cache.bytes_used();
  std::atomic<int> wrong = 0;
  const auto serve = [&](int number) {
    const Tokens own = make_tokens(cache, 2, 1.0 * number);
    const Tensor q(DType::float32, {2, 1, 1, 16});
    const Tensor out(DType::float32, q.shape());
    for (int round = 0; round < (light_effort() ? 30 : 300); ++round) {
      const int64_t child = cache.fork(root);
      cache.append(child, own.k, own.v);
      cache.attend(std::array{child, root}, q, out);
      wrong += first_column(out.values(), 16) == Values{number / 4.0, 0} ? 0 : 1;
      if (round % 30 == 0) {
        cache.save(folder / "cache");
        wrong += KVCache::load(folder / "cache").length(root) == 6 ? 0 : 1;
      }
      cache.truncate(child, 1);
      cache.release(child);
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int number = 1; number <= 4; ++number) threads.emplace_back(serve, number);
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_EQ(cache.bytes_used(), bytes);
}

}  // namespace
}  // namespace regard::test
