// What the operating system and the processor say about themselves.
#pragma once

#include <cstddef>
#include <string>

namespace regard {

/// A set of these bits. None implies another.
using CpuFeatures = unsigned;
namespace feature {
constexpr CpuFeatures avx2 = 1 << 0;    // With FMA and F16C.
constexpr CpuFeatures avx512 = 1 << 1;  // F, BW, DQ and VL.
constexpr CpuFeatures avx512_bf16 = 1 << 2;
constexpr CpuFeatures avx512_vnni = 1 << 3;
constexpr CpuFeatures avx_vnni = 1 << 4;
constexpr CpuFeatures neon_dot = 1 << 5;
constexpr CpuFeatures neon_i8mm = 1 << 6;
}  // namespace feature

/// Those that both the processor and the operating system support.
CpuFeatures cpu_features();

std::string cpu_name();

/// The CPUs that this process may use: its affinity mask, and on Linux its cgroup's quota.
int usable_cpus();

/// An environment variable, or "" if it is unset.
std::string environment(const char* name);

/// Asks for huge pages under memory that has not been touched yet. It is only advice.
void advise_huge_pages(void* memory, std::size_t bytes);

/// Has `handler` run in the child after every `fork`.
void after_fork(void (*handler)());

/// Tells the processor that this thread is in a spin loop.
inline void spin_pause() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace regard
