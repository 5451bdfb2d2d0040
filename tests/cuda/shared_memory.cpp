#include "cuda/shared_memory.h"

#include <algorithm>

namespace regard::test {

std::span<SharedMemory::Word> SharedMemory::words(cuda::Shared at, int bytes) {
  if (at % bytes != 0 || std::size_t{at} + bytes > bytes_.size()) {
    throw KernelMistake("an address in shared memory is misaligned or out of range");
  }
  return std::span(words_).subspan(at / 4, bytes / 4);
}

const std::byte* SharedMemory::read(int thread, cuda::Shared at, int bytes) {
  for (Word& word : words(at, bytes)) {
    if (word.in_flight) throw KernelMistake("a read of a copy that is under way");
    if (word.written_in == 0) throw KernelMistake("a read of shared memory that nothing wrote");
    if (word.written_in == period_ && word.writer != thread) {
      throw KernelMistake("a read races with a write");
    }
    word.reader = word.read_in == period_ && word.reader != thread ? several : thread;
    word.read_in = period_;
  }
  return &bytes_[at];
}

std::byte* SharedMemory::write(int thread, cuda::Shared at, int bytes) {
  for (Word& word : words(at, bytes)) {
    if (word.in_flight || (word.written_in == period_ && word.writer != thread) ||
        (word.read_in == period_ && word.reader != thread)) {
      throw KernelMistake("a write races with another access");
    }
    word.written_in = period_;
    word.writer = thread;
  }
  return &bytes_[at];
}

void SharedMemory::begin_copy(int thread, cuda::Shared at) {
  write(thread, at, 16);
  for (Word& word : words(at, 16)) word.in_flight = true;
}

std::byte* SharedMemory::end_copy(int thread, cuda::Shared at) {
  for (Word& word : words(at, 16)) word.in_flight = false;
  return write(thread, at, 16);
}

void SharedMemory::note_access(int thread, std::uintptr_t site, cuda::Shared at, int bytes) {
  Site& own = sites_[site];
  own.bytes = bytes;
  own.addresses[thread].push_back(static_cast<int>(at));
}

int64_t SharedMemory::pass_barrier() {
  ++period_;
  int64_t count = 0;
  for (auto& [key, site] : sites_) {
    for (auto* warp = std::begin(site.addresses); warp < std::end(site.addresses); warp += 32) {
      const std::size_t times =
          std::ranges::max_element(warp, warp + 32, {}, &std::vector<int>::size)->size();
      for (std::size_t time = 0; time < times; ++time) {
        int addresses[32];
        for (int lane = 0; lane < 32; ++lane)
          addresses[lane] = time < warp[lane].size() ? warp[lane][time] : -1;
        count += conflicts(addresses, site.bytes);
      }
    }
    for (std::vector<int>& each : site.addresses) each.clear();
  }
  return count;
}

/// The 32 banks serve 128 bytes in a turn, so wide accesses go a half or a quarter of a warp at a
/// time.
int SharedMemory::conflicts(const int (&addresses)[32], int bytes) {
  const int together = 128 / bytes;
  int extra = 0;
  for (int first = 0; first < 32; first += together) {
    int in_bank[32]{};
    for (const int* own = addresses + first; own < addresses + first + together; ++own) {
      if (*own >= 0 && std::find(addresses + first, own, *own) == own) ++in_bank[*own % 128 / 4];
    }
    extra += std::max(*std::ranges::max_element(in_bank) - 1, 0);
  }
  return extra;
}

}  // namespace regard::test
