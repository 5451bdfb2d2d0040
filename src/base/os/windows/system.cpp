#include "base/os/system.h"

#include <windows.h>

#include <bit>

namespace regard {

/// A mask covers one group of 64 processors. It is 0 for a process that spans several.
int usable_cpus() {
  DWORD_PTR own = 0;
  DWORD_PTR all = 0;
  const bool limited = GetProcessAffinityMask(GetCurrentProcess(), &own, &all) != 0 && own != 0;
  return limited ? std::popcount(own)
                 : static_cast<int>(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

/// Large pages take a privilege, and must be asked for with the memory.
void advise_huge_pages(void* /*memory*/, std::size_t /*bytes*/) {}

/// Windows has no `fork`.
void after_fork(void (* /*handler*/)()) {}

}  // namespace regard
