#include "base/os/float_mode.h"

namespace regard {
namespace {

#ifdef __x86_64__
constexpr std::uint64_t kernel_mode = 0x9fc0;  // MXCSR: FTZ, DAZ, every exception masked

std::uint64_t get_mode() {
  return __builtin_ia32_stmxcsr();
}
void set_mode(std::uint64_t mode) {
  __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode));
}
#elif defined(__aarch64__)
constexpr std::uint64_t kernel_mode = 1U << 24;  // FPCR: FZ

std::uint64_t get_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_mode(std::uint64_t mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
constexpr std::uint64_t kernel_mode = 0;  // Other processors keep the caller's mode.

std::uint64_t get_mode() {
  return 0;
}
void set_mode(std::uint64_t /*mode*/) {}
#endif

}  // namespace

KernelFloatMode::KernelFloatMode() : saved_(get_mode()) {
  set_mode(kernel_mode);
}

KernelFloatMode::~KernelFloatMode() {
  set_mode(saved_);
}

}  // namespace regard
