#include "base/os/system.h"

#include <sys/sysctl.h>

#include <algorithm>

namespace regard {
namespace {

/// 0 if the system has no such setting.
int setting(const char* name) {
  int value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

#ifdef __aarch64__
CpuFeatures cpu_features() {
  return (setting("hw.optional.arm.FEAT_DotProd") != 0 ? feature::neon_dot : 0) |
         (setting("hw.optional.arm.FEAT_I8MM") != 0 ? feature::neon_i8mm : 0);
}

std::string cpu_name() {
  char name[256] = {};
  std::size_t size = sizeof name - 1;
  return sysctlbyname("machdep.cpu.brand_string", name, &size, nullptr, 0) == 0 ? name : "unknown";
}
#endif

/// The fastest kind of core. Work is often shared out evenly, so a slower one would hold the rest
/// up.
int usable_cpus() {
  const int fastest = setting("hw.perflevel0.logicalcpu");
  return std::max(fastest > 0 ? fastest : setting("hw.logicalcpu"), 1);
}

/// The system chooses its pages itself.
void advise_huge_pages(void* /*memory*/, std::size_t /*bytes*/) {}

}  // namespace regard
