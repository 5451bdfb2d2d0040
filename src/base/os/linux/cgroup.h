#pragma once

#include <optional>
#include <string>

namespace regard {

/// The tightest CPU quota, rounded up, of this process's cgroup and those above it. `root` stands
/// before /proc and /sys.
std::optional<int> cgroup_cpu_quota(const std::string& root = "");

}  // namespace regard
