// One block's shared memory, which knows who has touched each word since the last barrier.
#pragma once

#include <map>
#include <stdexcept>
#include <vector>

#include "cuda/kernels/fragment.h"

namespace regard::test {

/// What would be undefined on a GPU.
class KernelMistake : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

class SharedMemory {
 public:
  explicit SharedMemory(int bytes) : bytes_(bytes), words_(bytes / 4) {}

  /// These throw for a race, for a word that has no value yet, and for a wrong address.
  const std::byte* read(int thread, cuda::Shared at, int bytes);
  std::byte* write(int thread, cuda::Shared at, int bytes);
  /// The 16 bytes have no value until `end_copy`.
  void begin_copy(int thread, cuda::Shared at);
  std::byte* end_copy(int thread, cuda::Shared at);

  /// The lanes of a warp that come to a site for the same time take part in one access.
  void note_access(int thread, std::uintptr_t site, cuda::Shared at, int bytes);
  /// Returns the turns that bank conflicts have added to those accesses since the last barrier.
  int64_t pass_barrier();

  /// Of one access, where a lane that takes no part has a negative address.
  static int conflicts(const int (&addresses)[32], int bytes);

 private:
  static constexpr int several = -1;
  struct Word {
    int written_in = 0;  // The barriers up to then, from 1.
    int writer = 0;
    int read_in = 0;
    int reader = 0;
    bool in_flight = false;
  };
  struct Site {
    int bytes = 0;
    std::vector<int> addresses[cuda::block_threads];
  };

  std::span<Word> words(cuda::Shared at, int bytes);

  std::vector<std::byte> bytes_;
  std::vector<Word> words_;
  std::map<std::uintptr_t, Site> sites_;
  int period_ = 1;
};

}  // namespace regard::test
