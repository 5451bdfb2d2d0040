#include <gtest/gtest.h>

#include "base/os/linux/cgroup.h"
#include "support/files.h"

namespace regard::test {
namespace {

class Cgroup : public testing::Test {
 protected:
  void put(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }
  std::optional<int> quota() const { return cgroup_cpu_quota(root_ / ""); }

 private:
  Folder root_;
};

TEST_F(Cgroup, Version2TakesTheTightestQuotaAbove) {
  EXPECT_EQ(quota(), std::nullopt);
  put("proc/self/cgroup", "0::/a/b\n");
  put("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  EXPECT_EQ(quota(), std::nullopt);
  put("sys/fs/cgroup/a/cpu.max", "250000 100000\n");
  put("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(quota(), 3);
}

TEST_F(Cgroup, Version1InAContainerThatSeesOnlyItsOwnFolder) {
  put("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1234\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(quota(), std::nullopt);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(quota(), 1);
}

}  // namespace
}  // namespace regard::test
