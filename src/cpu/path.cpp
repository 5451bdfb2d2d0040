#include "cpu/path.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "base/errors.h"
#include "regard/cpu.h"
#include "regard/executor.h"

namespace regard::cpu {
namespace {

// Atomics rather than a guarded static, which a `fork` could leave held for good.
constinit std::atomic<const Path*> chosen = nullptr;
constinit std::atomic<const Path*> replacement = nullptr;

Path choose_path() {
  const std::string wanted = environment("REGARD_ISA");
  const std::vector<const Target*> targets = available_targets();
  std::string names;
  for (auto first = targets.begin(); first != targets.end(); ++first) {
    if (wanted.empty() || wanted == (*first)->name) return Path({first, targets.end()});
    names.append(names.empty() ? "" : ", ").append((*first)->name);
  }
  Checker("regard").refuse("REGARD_ISA is \"", wanted,
                           "\", expected a path that this CPU runs: ", names);
}

}  // namespace

Path::Path(std::vector<const Target*> targets)
    : targets_(std::move(targets)), base_(*std::ranges::find_if(targets_, [](const Target* target) {
        return target->kernels != nullptr;
      })) {}

void Path::refuse(const Format& left, const Format& right) const {
  Checker("regard").refuse<WrongType>("the path ", name(), " has no product of ", left.name,
                                      " and ", right.name);
}

std::span<const Target* const> compiled_targets() {
  static constexpr std::array targets{
#ifdef __x86_64__
      &avx512_bf16_target, &avx512_vnni_target, &avx512_target, &avx_vnni_target, &avx2_target,
#elif defined(__aarch64__)
      &neon_i8mm_target, &neon_dot_target, &neon_target,
#endif
      &scalar_target};
  return targets;
}

std::vector<const Target*> available_targets() {
  const CpuFeatures has = cpu_features();
  std::vector<const Target*> targets;
  for (const Target* target : compiled_targets()) {
    if ((target->needs & has) == target->needs) targets.push_back(target);
  }
  return targets;
}

const Path& active_path() {
  if (const Path* path = replacement) return *path;
  const Path* existing = chosen;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<const Path>(choose_path());
  return chosen.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

void use_path(const Path* path) {
  replacement = path;
}

}  // namespace regard::cpu

regard::CpuInfo regard::cpu_info() {
  CpuInfo info{.name = cpu_name(),
               .isa = std::string(cpu::active_path().name()),
               .available = {},
               .threads = default_executor().worker_count()};
  for (const cpu::Target* target : cpu::available_targets()) {
    info.available.emplace_back(target->name);
  }
  return info;
}
