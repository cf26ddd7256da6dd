#include "base/cgroups.h"

#include "support/support.h"

namespace dstrain {
namespace {

TEST_CASE("the CPU quota is the least on the way from the process's cgroup to the root") {
  const test::ScratchFolder root;
  CHECK(!cpu_quota(root.path()));
  SUBCASE("version 2") {
    root.write("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    root.write("proc/self/cgroup", "0::/jobs/7/step\n");
    root.write("sys/fs/cgroup/jobs/7/step/cpu.max", "max 100000\n");
    CHECK(!cpu_quota(root.path()));
    root.write("sys/fs/cgroup/jobs/cpu.max", "800000 100000\n");
    root.write("sys/fs/cgroup/jobs/7/cpu.max", "250000 100000\n");
    root.write("sys/fs/cgroup/jobs/8/cpu.max", "100000 100000\n");
  }
  SUBCASE("version 1, in a container that has its own cgroup mounted") {
    root.write("proc/self/mountinfo",
               "31 23 0:27 /docker/a /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n");
    root.write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/a/inner\n");
    for (const auto& [folder, quota] : {std::pair("", "-1"), std::pair("inner/", "150000")}) {
      root.write(std::string("sys/fs/cgroup/cpu,cpuacct/") + folder + "cpu.cfs_quota_us", quota);
      root.write(std::string("sys/fs/cgroup/cpu,cpuacct/") + folder + "cpu.cfs_period_us", "50000");
    }
  }
  CHECK(cpu_quota(root.path()) == 3);
}

}  // namespace
}  // namespace dstrain
