#pragma once

#include <string>
#include <vector>

#include "regard/export.h"

namespace regard {

struct CpuInfo {
  std::string name;                    ///< The processor, as it names itself.
  std::string isa;                     ///< The path in use: the widest, or REGARD_ISA.
  std::vector<std::string> available;  ///< The paths that this CPU runs, widest first.
  int threads = 0;                     ///< The size of the default pool.
};

/// Throws std::invalid_argument if REGARD_ISA or REGARD_NUM_THREADS cannot be honoured.
REGARD_API CpuInfo cpu_info();

}  // namespace regard
