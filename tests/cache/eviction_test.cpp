#include "regard/kv_cache.h"
#include "support/case.h"

namespace regard::test {
namespace {

/// Rotated as if at positions from 0 on.
Tensor at_positions(const Tensor& keys, bool interleaved) {
  int position = 0;
  const Tensor turned(DType::float32, keys.shape());
  rope(keys, Tensor(DType::int32, {keys.shape()[1]}, [&] { return position++; }), turned,
       {.base = 100, .interleaved = interleaved});
  return turned;
}

TEST(Eviction, LeavesWhatTheKeptTokensAloneWouldHaveStored) {
  for (const auto& [dtype, error] : {std::pair(DType::float32, 1e-5), {DType::int8, 0.05}}) {
    for (const bool interleaved : {false, true}) {
      Random random(1);
      const Tensor tokens(DType::float32, {2, 50, 8}, [&] { return random.normal(); });
      const Tensor kept(DType::float32, {2, 13, 8});
      for (int64_t at = 0; at < 2 * 13 * 8; ++at) {
        const int64_t token = at / 8 % 13;
        kept.set({at / 8 / 13, token, at % 8},
                 tokens.at({at / 8 / 13, token < 3 ? token : token + 37, at % 8}));
      }
      KVCache cache({.layers = 2, .kv_heads = 2, .head_dim = 8, .dtype = dtype, .page_size = 4});
      const int64_t sequence = cache.new_sequence();
      for (const int layer : {0, 1})
        cache.append(sequence, at_positions(tokens, interleaved), tokens, layer);
      const int64_t page = cache.bytes_used() / 13;
      const int64_t fork = cache.fork(sequence);

      const EvictOptions options{
          .first = 3, .recent = 10, .rotary = Rotary{100}, .interleaved = interleaved};
      EXPECT_EQ(cache.evict(sequence, options), 37);
      EXPECT_EQ(cache.evict(sequence, options), 0);
      for (const auto& [id, expected] : {std::pair(sequence, kept), {fork, tokens}}) {
        const Tensor k(DType::float32, expected.shape());
        const Tensor v(DType::float32, expected.shape());
        cache.read(id, k, v, 1);
        EXPECT_TRUE(near(k.values(), at_positions(expected, interleaved).values(), error));
        EXPECT_TRUE(near(v.values(), expected.values(), error));
      }
      cache.release(fork);
      EXPECT_EQ(cache.bytes_used(), 4 * page);
    }
  }
}

TEST(Eviction, ThatCannotUnshareItsPagesChangesNothing) {
  KVCache cache({.layers = 1, .kv_heads = 1, .head_dim = 8, .page_size = 4, .max_bytes = 1024});
  const Tensor tokens(DType::float32, {1, 16, 8}, 1);
  cache.append(cache.new_sequence(), tokens, tokens);
  const int64_t fork = cache.fork(0);
  EXPECT_THROW(cache.evict(fork, {.recent = 4}), CacheFull);
  EXPECT_EQ(cache.length(fork), 16);
}

}  // namespace
}  // namespace regard::test
