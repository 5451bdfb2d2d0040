#include "base/os/system.h"

#include <sched.h>
#include <sys/mman.h>
#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <memory>
#include <thread>

#include "base/os/linux/cgroup.h"
#include "base/shapes.h"

namespace regard {
namespace {

/// The quota set on one cgroup folder, in version 2's file or version 1's two.
std::optional<int> folder_quota(const std::string& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(ceil_div(quota, period));
}

}  // namespace

#ifndef __x86_64__
CpuFeatures cpu_features() {
  CpuFeatures features = 0;
#ifdef __aarch64__
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) features |= feature::neon_dot;
  if ((getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0) features |= feature::neon_i8mm;
#endif
  return features;
}

std::string cpu_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unknown";
}
#endif

std::optional<int> cgroup_cpu_quota(const std::string& root) {
  std::optional<int> tightest;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // "id:controllers:/path"
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    const std::string mount = root + "/sys/fs/cgroup" + (controllers.empty() ? "" : "/cpu");
    for (std::string path = line.substr(second + 1);; path.erase(path.rfind('/'))) {
      const std::optional<int> quota = folder_quota(mount + path);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (path.find('/') == std::string::npos) break;
    }
  }
  return tightest;
}

int usable_cpus() {
  cpu_set_t set;
  const int allowed = sched_getaffinity(0, sizeof set, &set) == 0
                          ? CPU_COUNT(&set)
                          : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, std::min(allowed, cgroup_cpu_quota().value_or(allowed)));
}

void advise_huge_pages(void* memory, std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  if (std::align(huge_page, huge_page, memory, bytes) != nullptr) {
    madvise(memory, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  }
}

}  // namespace regard
