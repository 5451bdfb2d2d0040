// What calls allocate, seen by replacing the global allocation functions.
#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>

#include "regard/regard.h"
#include "support/case.h"

namespace {

std::atomic<std::size_t> allocated = 0;
std::atomic<int> until_failure = -1;  // The allocations that still succeed, unless negative.

[[gnu::noinline]] void* allocate(std::size_t bytes, std::size_t alignment) {
  const bool fails = until_failure >= 0 && until_failure.fetch_sub(1) == 0;
  void* memory = nullptr;
#ifdef _WIN32
  if (!fails) memory = _aligned_malloc(bytes, alignment);
#else
  if (!fails && posix_memalign(&memory, alignment, bytes) != 0) memory = nullptr;
#endif
  if (memory == nullptr) throw std::bad_alloc();
  allocated += bytes;
  return memory;
}

}  // namespace

// Only the kernels' working memory and a cache's pages have an alignment of their own.
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<std::size_t>(alignment));
}

void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept {
#ifdef _WIN32
  _aligned_free(memory);
#else
  std::free(memory);
#endif
}

namespace regard::test {
namespace {

/// Scratch memory belongs to the calling thread, so a new thread starts with none.
void on_a_new_thread(const std::function<void()>& function) {
  std::thread(function).join();
}

std::size_t allocated_by(const Case& call) {
  const std::size_t before = allocated;
  Threads threads(2);
  call.run(&threads);
  return allocated - before;
}

TEST(Memory, RepeatedCallsReuseTheirScratch) {
  on_a_new_thread([] {
    const Case call = uniform_inputs({.query_len = 100, .key_len = 100});
    EXPECT_GT(allocated_by(call), 0U);
    EXPECT_EQ(allocated_by(call), 0U);
  });
}

TEST(Memory, DoesNotGrowWithTheLengthOrCopyAMask) {
  on_a_new_thread([] {
    constexpr int64_t length = 32768;
    Case call = uniform_inputs({.query_len = length, .key_len = length, .head_dim = 1});
    call.window = {.left = 3, .right = 0};
    call.mask = Tensor(DType::boolean, {1, length}, 1).expanded({length, length});
    EXPECT_LT(allocated_by(call), 1U << 20);
  });
}

TEST(Memory, AFailedAllocationIsAnExceptionAndWritesNothing) {
  on_a_new_thread([] {
    const Case call = uniform_inputs({});
    const Tensor out(DType::float32, {1, 1, 1, 8}, 77);
    until_failure = 0;
    EXPECT_THROW(attention(call.q, call.k, call.v, out), std::bad_alloc);
    EXPECT_EQ(out.values(), Values(8, 77));
    EXPECT_EQ(call.run().out, Values(8, 1));
  });
}

TEST(Memory, AFailedAllocationLeavesACacheAsItWas) {
  KVCache cache({.layers = 1, .kv_heads = 1, .head_dim = 1, .page_size = 2});
  const Tensor tokens(DType::float32, {1, 3, 1}, {1, 2, 3});
  const int64_t parent = cache.new_sequence();
  cache.append(parent, tokens, tokens);
  const int64_t child = cache.fork(parent);
  until_failure = 0;
  EXPECT_THROW(cache.append(child, tokens, tokens), std::bad_alloc);
  EXPECT_EQ(cache.length(child), 3);
  EXPECT_EQ(cache.bytes_used(), 2 * 16);
}

/// Fails the first allocation of `call`, then the second, and so on until it has none left to fail.
void fail_each_allocation(const std::function<void()>& call, const std::function<void()>& check) {
  for (int count = 0, failed = 1; failed == 1; ++count) {
    on_a_new_thread([&] {
      until_failure = count;
      try {
        call();
        failed = 0;
      } catch (const std::bad_alloc&) {
        check();
      }
      until_failure = -1;
    });
    EXPECT_GT(count + failed, 0);
  }
}

TEST(Memory, AnyFailedAllocationLeavesAnEngineItsTokens) {
  const Model model = Model::load(REGARD_TEST_DATA "/trained-v1", {.quantize = Quantize::int8});
  const auto tokens = [&](bool troubled) {
    Engine engine(model);
    for (const int64_t length : {3, 20})
      engine.submit(std::vector<int64_t>(length, 5), {.max_tokens = 4});
    std::vector<int64_t> made;
    for (int failure = 0; engine.busy(); ++failure) {
      on_a_new_thread([&] {
        until_failure = troubled ? failure : -1;
        try {
          for (const EngineEvent& event : engine.step()) made.push_back(event.token.value_or(-1));
          failure = -1;
        } catch (const std::bad_alloc&) {
          EXPECT_TRUE(troubled);
        }
        until_failure = -1;
      });
    }
    return made;
  };
  EXPECT_EQ(tokens(true), tokens(false));
}

TEST(Memory, AnyFailedAllocationLeavesAModelsCacheAndATrainerAsTheyWere) {
  const Model model = Model::load(REGARD_TEST_DATA "/trained-v1");
  KVCacheOptions options = model.cache_options();
  options.page_size = 8;
  KVCache cache(options);
  const std::vector<int64_t> ids(20, 5);
  const Tensor logits(DType::float32, {1, model.info().vocabulary});
  const LogitsOptions place{.cache = &cache, .sequence = cache.new_sequence()};
  fail_each_allocation([&] { model.logits(ids, logits, place); },
                       [&] { EXPECT_EQ(cache.bytes_used(), 0); });
  EXPECT_EQ(cache.length(place.sequence), 20);

  const TrainerOptions sizes{.vocabulary = 7, .width = 4, .layers = 1, .heads = 1};
  Trainer troubled(sizes);
  Trainer spared(sizes);
  const ConstView batch(ids.data(), {2, 10});
  fail_each_allocation([&] { troubled.step(batch, 0.1); }, [&] { EXPECT_EQ(troubled.steps(), 0); });
  spared.step(batch, 0.1);
  EXPECT_EQ(troubled.loss(batch), spared.loss(batch));
}

}  // namespace
}  // namespace regard::test
