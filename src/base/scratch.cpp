#include "base/scratch.h"

#include <utility>

namespace regard {
namespace {

// A call that needs more than this runs so long that allocating again costs it nothing.
constexpr int64_t largest_kept = int64_t{64} << 20;

}  // namespace

ScratchBuffer::Buffer& ScratchBuffer::kept() {
  thread_local Buffer buffer;
  return buffer;
}

// The buffer is taken, not shared: a work-stealing executor may start a second call on this thread
// while the first waits.
ScratchBuffer::ScratchBuffer(int64_t bytes) : buffer_(std::exchange(kept(), {})) {
  if (buffer_.bytes >= bytes) return;
  buffer_ = {};
  buffer_ = {allocate(bytes), bytes};
}

ScratchBuffer::~ScratchBuffer() {
  if (buffer_.bytes <= largest_kept && buffer_.bytes > kept().bytes) kept() = std::move(buffer_);
}

}  // namespace regard
