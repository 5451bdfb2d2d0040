// Working memory that a calling thread keeps, so that repeated calls allocate nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/shapes.h"

namespace regard {

/// Two cache lines: processors fetch lines in pairs, and two workers must not share one.
constexpr int64_t scratch_alignment = 128;

/// Borrows the thread's buffer for the length of a call. Its contents are arbitrary.
class Scratch {
 public:
  /// Throws std::bad_alloc if the buffer has to grow and cannot.
  explicit Scratch(int64_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::byte* data() const { return buffer_.memory.get(); }

 private:
  struct Free {
    void operator()(std::byte* memory) const;
  };
  struct Buffer {
    std::unique_ptr<std::byte, Free> memory;
    int64_t bytes = 0;
  };

  static Buffer& kept();

  Buffer buffer_;
};

/// Cuts arrays from a buffer. Without a buffer it only adds up their sizes, so that one piece of
/// code both measures a layout and builds it.
class Arena {
 public:
  explicit Arena(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    T* array = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    used_ += round_up(count * int64_t{sizeof(T)}, scratch_alignment);
    return array;
  }

  /// The bytes that `build(arena)` takes.
  template <class Build>
  static int64_t measure(const Build& build) {
    Arena arena(nullptr);
    build(arena);
    return arena.used_;
  }

 private:
  std::byte* memory_;
  int64_t used_ = 0;
};

}  // namespace regard
