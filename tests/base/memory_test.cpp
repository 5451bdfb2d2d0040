// What calls allocate, seen by replacing the global allocation functions.
#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>

#include "regard/kv_cache.h"
#include "support/case.h"

namespace {

std::atomic<std::size_t> allocated = 0;
std::atomic<bool> failing = false;

[[gnu::noinline]] void* allocate(std::size_t bytes, std::size_t alignment) {
  void* memory = nullptr;
  if (failing || posix_memalign(&memory, alignment, bytes) != 0) throw std::bad_alloc();
  allocated += bytes;
  return memory;
}

}  // namespace

// Only the kernels' working memory and a cache's pages have an alignment of their own.
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<std::size_t>(alignment));
}

void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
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
    failing = true;
    EXPECT_THROW(attention(call.q, call.k, call.v, out), std::bad_alloc);
    failing = false;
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
  failing = true;
  EXPECT_THROW(cache.append(child, tokens, tokens), std::bad_alloc);
  failing = false;
  EXPECT_EQ(cache.length(child), 3);
  EXPECT_EQ(cache.bytes_used(), 2 * 16);
}

}  // namespace
}  // namespace regard::test
