#include "base/memory.h"

#include <new>

#include "base/os/system.h"

namespace regard {

void FreeMemory::operator()(std::byte* memory) const {
  ::operator delete(memory, std::align_val_t{scratch_alignment});
}

Memory allocate(int64_t bytes) {
  Memory memory(
      static_cast<std::byte*>(::operator new(bytes, std::align_val_t{scratch_alignment})));
  advise_huge_pages(memory.get(), bytes);
  return memory;
}

int64_t Stack::capacity() const {
  int64_t bytes = 0;
  for (const Block& block : blocks_) bytes += block.bytes;
  return bytes;
}

std::byte* Stack::take_bytes(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), scratch_alignment);
  Mark top = top_;
  if (top.used > 0 && top.used + bytes > blocks_[top.block].bytes) top = {top.block + 1, 0};
  if (top.block == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[top.block];
  if (block.bytes < bytes) {
    // Blocks grow with the stack, so that a small one stays small and a large one has few.
    constexpr int64_t smallest = int64_t{64} << 10;
    constexpr int64_t most_to_spare = int64_t{16} << 20;
    const int64_t size = bytes + std::clamp(std::max(bytes, capacity()), smallest, most_to_spare);
    block = {};
    block = {allocate(size), size};
  }
  top_ = {top.block, top.used + bytes};
  return block.memory.get() + top.used;
}

}  // namespace regard
