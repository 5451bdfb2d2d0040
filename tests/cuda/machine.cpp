#include "cuda/machine.h"

#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <numeric>
#include <random>

#include "cuda/layouts.h"
#include "cuda/model.h"

namespace regard::test {
namespace {

using boost::context::fiber;
using cuda::block_threads;
using cuda::Fragment;

/// What a thread waits for its warp, or its block, to do with it.
enum class Meeting : std::uint8_t {
  none,
  ended,
  barrier,
  ballot,
  shuffle,
  load,
  load_transposed,
  bfloat16,
  float16
};

struct Thread {
  struct Copy {
    cuda::Shared to;
    const void* from;
  };

  fiber own;
  Meeting meeting = Meeting::none;
  std::uint64_t value = 0;
  int distance = 0;
  Fragment a{};
  std::uint32_t b[2]{};
  float* sums = nullptr;
  std::vector<Copy> copies;
};

float element_of(const std::uint32_t* words, int element, Meeting type) {
  const std::uint32_t bits = words[element / 2] >> element % 2 * 16;
  return type == Meeting::bfloat16 ? cuda::unpack<DType::bfloat16>(bits)
                                   : cuda::unpack<DType::float16>(bits);
}

class Block {
 public:
  TestGpu& gpu;
  const int index;
  const int count;
  SharedMemory memory;
  int current = 0;

  Block(TestGpu& owner, int number, int blocks, int shared_bytes)
      : gpu(owner), index(number), count(blocks), memory(shared_bytes) {}

  Thread& thread() { return threads_[current]; }

  void meet(Meeting meeting) {
    thread().meeting = meeting;
    scheduler_ = std::move(scheduler_).resume();
  }

  /// Whether the barrier or the wait here is to be left out.
  bool omits(const std::source_location& site) {
    if (current != 0 && gpu.planted.missing.empty()) return false;
    const std::string name = std::string(site.file_name()) + ":" + std::to_string(site.line());
    gpu.sites.insert(name);
    return name == gpu.planted.missing;
  }

  void run(const ModelledKernel& kernel, const cuda::Job& job, std::mt19937_64& random) {
    static boost::context::pooled_fixedsize_stack stacks(std::size_t{64} << 10);
    for (Thread& each : threads_)
      each.own = fiber(std::allocator_arg, stacks,
                       [&](fiber&& from) { return body(kernel, job, std::move(from)); });
    int warps[] = {0, 32, 64, 96};
    std::iota(lanes_.begin(), lanes_.end(), 0);
    while (true) {
      std::ranges::shuffle(warps, random);
      std::ranges::shuffle(lanes_, random);
      for (const int first : warps) run_warp(first);
      gpu.bank_conflicts += memory.pass_barrier();
      if (agreed(threads_) == Meeting::ended) return;
      const bool any =
          std::ranges::any_of(threads_, [](const Thread& each) { return each.value != 0; });
      for (Thread& each : threads_) each.value = any;
    }
  }

 private:
  fiber body(const ModelledKernel& kernel, const cuda::Job& job, fiber&& from) {
    scheduler_ = std::move(from);
    try {
      kernel.run(job);
      if (!thread().copies.empty()) throw KernelMistake("a thread ends with a copy under way");
      thread().meeting = Meeting::ended;
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
    return std::move(scheduler_);
  }

  static Meeting agreed(std::span<const Thread> threads) {
    if (std::ranges::count(threads, threads[0].meeting, &Thread::meeting) != std::ssize(threads)) {
      throw KernelMistake("threads that must act together do not");
    }
    return threads[0].meeting;
  }

  /// Up to its next barrier.
  void run_warp(int first) {
    const std::span<Thread> warp = std::span(threads_).subspan(first, 32);
    while (true) {
      for (const int lane : lanes_) {
        current = first + lane;
        warp[lane].own = std::move(warp[lane].own).resume();
        if (error_) std::rethrow_exception(error_);
      }
      const Meeting meeting = agreed(warp);
      if (meeting <= Meeting::barrier) return;
      if (meeting <= Meeting::shuffle) {
        exchange(warp, meeting);
      } else if (meeting <= Meeting::load_transposed) {
        load(warp, first, meeting == Meeting::load_transposed);
      } else {
        multiply(warp, meeting);
      }
    }
  }

  static void exchange(std::span<Thread> warp, Meeting meeting) {
    std::uint64_t given[32];
    std::uint64_t votes = 0;
    for (int lane = 0; lane < 32; ++lane) {
      given[lane] = warp[lane].value;
      votes |= (given[lane] & 1) << lane;
    }
    for (int lane = 0; lane < 32; ++lane)
      warp[lane].value = meeting == Meeting::ballot ? votes : given[lane ^ warp[lane].distance];
  }

  void load(std::span<Thread> warp, int first, bool transposed) {
    int addresses[32];
    std::uint16_t rows[32][8];
    for (int lane = 0; lane < 32; ++lane) {
      addresses[lane] = static_cast<int>(warp[lane].value);
      std::memcpy(rows[lane], memory.read(first + lane, addresses[lane], 16), 16);
    }
    gpu.bank_conflicts += SharedMemory::conflicts(addresses, 16);
    for (int lane = 0; lane < 32; ++lane) {
      std::uint16_t own[8];
      for (int element = 0; element < 8; ++element) {
        const Cell cell = loaded_cell(lane, element, transposed);
        own[element] = rows[cell.row][cell.column];
      }
      warp[lane].a = std::bit_cast<Fragment>(own);
    }
  }

  void multiply(std::span<Thread> warp, Meeting type) {
    ++gpu.products;
    float a[16][16];
    float b[16][8];
    for (int lane = 0; lane < 32; ++lane) {
      for (int element = 0; element < 8; ++element) {
        const Cell cell =
            left_operand_cell(lane, element ^ (gpu.planted.wrong_fragment && element >= 6));
        a[cell.row][cell.column] = element_of(warp[lane].a.words, element, type);
      }
      for (int element = 0; element < 4; ++element) {
        const Cell cell = right_operand_cell(lane, element);
        b[cell.row][cell.column] = element_of(warp[lane].b, element, type);
      }
    }
    float c[16][8]{};
    for (int i = 0; i < 16; ++i) {
      for (int k = 0; k < 16; ++k) {
        for (int j = 0; j < 8; ++j) c[i][j] += a[i][k] * b[k][j];
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int element = 0; element < 4; ++element) {
        const Cell cell = sum_cell(lane, element);
        warp[lane].sums[element] += c[cell.row][cell.column];
      }
    }
  }

  std::array<int, 32> lanes_{};
  std::exception_ptr error_;
  fiber scheduler_;
  std::array<Thread, block_threads> threads_;
};

Block* running = nullptr;

std::uintptr_t key_of(const std::source_location& site) {
  return reinterpret_cast<std::uintptr_t>(site.function_name()) * 4096 + site.line();
}

}  // namespace

const bool TestGpu::is_model = true;

void* TestGpu::scratch(int64_t bytes) {
  scratch_bytes = bytes;
  if (!callers_scratch) scratch_ = std::make_shared<Fragment[]>(ceil_div(bytes, 16));
  return std::memset(callers_scratch ? callers_scratch(bytes) : scratch_.get(), 0xff,
                     bytes);  // NaN
}

void TestGpu::launch(cuda::Kernel kernel, const cuda::Variant& variant, int blocks,
                     const cuda::Job& job) {
  launched.emplace_back(kernel, variant);
  if (!runs_kernels) return;
  const ModelledKernel found = find_modelled_kernel(kernel, variant);
  std::mt19937_64 random(seed++);
  std::vector<int> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  for (const int index : order) {
    Block block(*this, index, blocks, found.shared_bytes);
    running = &block;
    block.run(found, job, random);
  }
}

}  // namespace regard::test

namespace regard::cuda {

using test::Meeting;
using test::running;

int thread_index() {
  return running->current;
}
int block_index() {
  return running->index;
}
int block_count() {
  return running->count;
}
void fail(const char* message) {
  throw test::DeviceAssertion(message);
}

void barrier(std::source_location site) {
  if (!running->omits(site)) barrier_any(false);
}

bool barrier_any(bool value) {
  running->thread().value = value;
  running->meet(Meeting::barrier);
  return running->thread().value != 0;
}

uint32_t ballot(bool value) {
  running->thread().value = value;
  running->meet(Meeting::ballot);
  return static_cast<uint32_t>(running->thread().value);
}

uint64_t shuffle_xor(uint64_t value, int distance) {
  running->thread().value = value;
  running->thread().distance = distance;
  running->meet(Meeting::shuffle);
  return running->thread().value;
}

void access_shared(Shared at, void* value, int bytes, bool writes,
                   const std::source_location& site) {
  running->memory.note_access(running->current, test::key_of(site), at, bytes);
  if (writes) {
    std::memcpy(running->memory.write(running->current, at, bytes), value, bytes);
  } else {
    std::memcpy(value, running->memory.read(running->current, at, bytes), bytes);
  }
}

void copy_async(Shared to, const void* from, bool reads, std::source_location site) {
  if (reinterpret_cast<std::uintptr_t>(from) % 16 != 0)
    throw test::KernelMistake("a copy's source is misaligned");
  running->memory.note_access(running->current, test::key_of(site), to, 16);
  running->memory.begin_copy(running->current, to);
  running->thread().copies.push_back({to, reads ? from : nullptr});
}

void wait_for_copies(std::source_location site) {
  if (running->omits(site)) return;
  constexpr Fragment zeros{};
  for (const auto& [to, from] : running->thread().copies) {
    std::memcpy(running->memory.end_copy(running->current, to), from == nullptr ? &zeros : from,
                16);
  }
  running->thread().copies.clear();
}

Fragment load_matrices(Shared row, bool transposed) {
  running->thread().value = row;
  running->meet(transposed ? Meeting::load_transposed : Meeting::load);
  return running->thread().a;
}

void multiply_add(DType type, Sums& c, const Fragment& a, uint32_t b0, uint32_t b1) {
  test::Thread& own = running->thread();
  own.sums = c;
  own.a = a;
  own.b[0] = b0;
  own.b[1] = b1;
  running->meet(type == DType::bfloat16 ? Meeting::bfloat16 : Meeting::float16);
}

}  // namespace regard::cuda
