// What is the same on every operating system.
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>
#include <cstdlib>

#include "base/os/system.h"

namespace regard {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

#ifdef __x86_64__
namespace {

struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  /// All are 0 for a leaf that the processor lacks.
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_all(unsigned word, unsigned bits) {
  return (word & bits) == bits;
}

}  // namespace

CpuFeatures cpu_features() {
  if (!has_all(Cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
  unsigned saved = 0;  // The registers that the operating system keeps for each thread.
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  constexpr unsigned ymm = 0x06;
  constexpr unsigned zmm = 0xe6;
  const Cpuid first(7);
  if (!has_all(saved, ymm) || !has_all(first.ebx, bit_AVX2)) return 0;
  const unsigned second = first.eax >= 1 ? Cpuid(7, 1).eax : 0;
  CpuFeatures features = feature::avx2 | (has_all(second, bit_AVXVNNI) ? feature::avx_vnni : 0);
  if (has_all(saved, zmm) &&
      has_all(first.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    features |= feature::avx512 | (has_all(first.ecx, bit_AVX512VNNI) ? feature::avx512_vnni : 0) |
                (has_all(second, bit_AVX512BF16) ? feature::avx512_bf16 : 0);
  }
  return features;
}

std::string cpu_name() {
  const std::array parts{Cpuid(0x80000002), Cpuid(0x80000003), Cpuid(0x80000004)};
  const std::string_view padded(reinterpret_cast<const char*>(parts.data()), sizeof parts);
  std::string name(padded.substr(0, padded.find('\0')));
  name.erase(name.find_last_not_of(' ') + 1).erase(0, name.find_first_not_of(' '));
  return name.empty() ? "unknown" : name;
}
#endif

}  // namespace regard
