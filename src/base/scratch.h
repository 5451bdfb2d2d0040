// Working memory that a calling thread keeps, so that repeated calls allocate nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "base/memory.h"

namespace regard {

/// Borrows the thread's buffer for the length of a call. Its contents are arbitrary.
class ScratchBuffer {
 public:
  /// Throws std::bad_alloc if the buffer has to grow and cannot.
  explicit ScratchBuffer(int64_t bytes);
  ~ScratchBuffer();
  ScratchBuffer(const ScratchBuffer&) = delete;
  ScratchBuffer& operator=(const ScratchBuffer&) = delete;

  std::byte* data() const { return buffer_.memory.get(); }

 private:
  struct Buffer {
    Memory memory;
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

  int64_t used() const { return used_; }

 private:
  std::byte* memory_;
  int64_t used_ = 0;
};

/// A call's working memory: `make_shared(arena)` builds what all workers have in common, and
/// `make_worker(shared, arena)` one worker's own. Both are first called to measure.
template <class MakeShared, class MakeWorker>
class Scratch {
 public:
  Scratch(const MakeShared& make_shared, int workers, const MakeWorker& make_worker)
      : make_worker_(make_worker),
        sizes_(measure(make_shared, make_worker)),
        buffer_(sizes_.shared + workers * sizes_.worker),
        arena_(buffer_.data()),
        shared_(make_shared(arena_)) {}

  const auto& shared() const { return shared_; }

  auto worker(int number) const {
    Arena arena(buffer_.data() + sizes_.shared + number * sizes_.worker);
    return make_worker_(shared_, arena);
  }

 private:
  struct Sizes {
    int64_t shared;
    int64_t worker;
  };

  static Sizes measure(const MakeShared& make_shared, const MakeWorker& make_worker) {
    Arena common(nullptr);
    Arena own(nullptr);
    const auto shared = make_shared(common);
    make_worker(shared, own);
    return {.shared = common.used(), .worker = own.used()};
  }

  MakeWorker make_worker_;
  Sizes sizes_;
  ScratchBuffer buffer_;
  Arena arena_;
  std::invoke_result_t<MakeShared, Arena&> shared_;
};

/// For workers that have nothing in common: `make_worker(arena)` builds each.
template <class MakeWorker>
auto unshared_scratch(int workers, const MakeWorker& make_worker) {
  return Scratch([](Arena& /*arena*/) { return nullptr; }, workers,
                 [make_worker](std::nullptr_t, Arena& arena) { return make_worker(arena); });
}

}  // namespace regard
