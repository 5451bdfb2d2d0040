// Large blocks of memory, and a stack of them for arrays that come and go in order.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "base/shapes.h"

namespace regard {

/// Two cache lines: processors prefetch lines in pairs, and two workers must not share one.
constexpr int64_t scratch_alignment = 128;

struct FreeMemory {
  void operator()(std::byte* memory) const;
};
using Memory = std::unique_ptr<std::byte, FreeMemory>;

/// Aligned, on huge pages if it is large, and with arbitrary contents.
Memory allocate(int64_t bytes);

/// Released memory is kept, so the same work done again allocates nothing.
class Stack {
 public:
  struct Mark {
    std::size_t block = 0;
    int64_t used = 0;
  };

  /// Releases at its end what was taken during its life.
  class Scope {
   public:
    explicit Scope(Stack& stack) : stack_(stack), mark_(stack.mark()) {}
    ~Scope() { stack_.release(mark_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Stack& stack_;
    Mark mark_;
  };

  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(take_bytes(count * int64_t{sizeof(T)}));
  }

  Mark mark() const { return top_; }
  void release(const Mark& mark) { top_ = mark; }
  int64_t capacity() const;

 private:
  struct Block {
    Memory memory;
    int64_t bytes = 0;
  };

  std::byte* take_bytes(int64_t bytes);

  std::vector<Block> blocks_;
  Mark top_;
};

}  // namespace regard
