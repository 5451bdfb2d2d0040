#include "cpu/target.h"

#include <array>
#include <atomic>
#include <string>

#include "base/errors.h"
#include "base/os/system.h"
#include "regard/cpu.h"
#include "regard/executor.h"

namespace regard::cpu {
namespace {

constinit std::atomic<const Target*> active = nullptr;

const Target& choose_target() {
  const std::string wanted = environment("REGARD_ISA");
  std::string names;
  for (const Target* target : available_targets()) {
    if (wanted.empty() || wanted == target->name) return *target;
    names.append(names.empty() ? "" : ", ").append(target->name);
  }
  Checker("regard").refuse("REGARD_ISA is \"", wanted,
                           "\", expected a path that this CPU runs: ", names);
}

}  // namespace

std::span<const Target* const> available_targets() {
#ifdef __x86_64__
  // Each needs all that the next one does.
  static constexpr std::array targets{&avx512_bf16_target, &avx512_target, &avx2_target,
                                      &scalar_target};
  const CpuFeatures has = cpu_features();
  return std::span(targets).last(1 + int{has.avx2} + int{has.avx512} + int{has.avx512_bf16});
#elif defined(__aarch64__)
  static constexpr std::array targets{&neon_target, &scalar_target};
  return targets;
#else
  static constexpr std::array targets{&scalar_target};
  return targets;
#endif
}

const Target& active_target() {
  if (active == nullptr) active = &choose_target();
  return *active;
}

void use_target(const Target& target) {
  active = &target;
}

template <>
Kernels<float> active_kernels(bool all_bfloat16) {
  const Target& target = active_target();
  Kernels<float> kernels = *target.kernels;
  if (all_bfloat16 && target.bfloat16_products != nullptr) {
    kernels.products = *target.bfloat16_products;
  }
  return kernels;
}

template <>
Kernels<double> active_kernels(bool /*all_bfloat16*/) {
  active_target();  // A wrong REGARD_ISA is an error for every type.
  return float64_kernels;
}

}  // namespace regard::cpu

regard::CpuInfo regard::cpu_info() {
  CpuInfo info{.name = cpu_name(),
               .isa = std::string(cpu::active_target().name),
               .available = {},
               .threads = default_executor().worker_count()};
  for (const cpu::Target* target : cpu::available_targets()) {
    info.available.emplace_back(target->name);
  }
  return info;
}
