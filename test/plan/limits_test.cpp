#include "plan/limits.h"

#include "support/support.h"

namespace dstrain::plan {
namespace {

constexpr std::int64_t kKibibyte = 1024;

TEST_CASE("link speeds are read as people write them") {
  for (const char* text :
       {"10Gbit", "10gbit/s", "10 Gbps", "10Gb/s", "10GBIT", "10000 Mbits/s", "1.25GB/s", "1250MBps"}) {
    CAPTURE(text);
    CHECK(parse_rate(text, "") == 1.25e9);
  }
  CHECK(parse_rate("2GiB/s", "") == 2'147'483'648);
  for (const char* bad :
       {"", "10", "10G", "Gbit", "10it", "0Gbit", "-1Gbit", "10Gbit/h", "nanGbit", "1e30Gbit", "9bit"}) {
    CAPTURE(bad);
    CHECK_CONTAINS(test::input_error_of([&] { parse_rate(bad, "--link-speed"); }), "--link-speed is \"");
  }
}

TEST_CASE("sizes are read as people write them") {
  CHECK(parse_size("11GB", "") == 11'000'000'000);
  CHECK(parse_size("80GiB", "") == 85'899'345'920);
  CHECK(parse_size("512 mb", "") == 512'000'000);
  CHECK(parse_size("1.5G", "") == 1'610'612'736);
  CHECK(parse_size("2Ti", "") == 2'199'023'255'552);
  CHECK(parse_size("16000000000", "") == 16'000'000'000);
  for (const char* bad : {"", "GB", "11", "0GB", "-4GB", "11GBs", "11,5GB", "nan", "infGB", "1e30GB"}) {
    CAPTURE(bad);
    CHECK_CONTAINS(test::input_error_of([&] { parse_size(bad, "--device-memory"); }),
                   "--device-memory is \"");
  }
}

TEST_CASE("every ancestor's limit counts in a version 2 hierarchy, less what cannot be reclaimed") {
  const test::ScratchFolder root;
  root.write("proc/meminfo", "MemTotal: 900 kB\nMemFree: 100 kB\nMemAvailable: 700 kB\nSwapFree: 50 kB\n");
  root.write("proc/self/cgroup", "0::/job/step/task\n");
  root.write("proc/self/mountinfo",
             "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
             "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
  root.write("sys/fs/cgroup/job/step/task/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "9000\n");
  root.write("sys/fs/cgroup/job/step/memory.swap.max", "0\n");
  root.write("sys/fs/cgroup/job/memory.max", "8000\n");
  root.write("sys/fs/cgroup/job/memory.current", "7000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "anon 2000\nshmem 500\nactive_file 1500\ninactive_file 3000\n");
  root.write("sys/fs/cgroup/job/memory.swap.max", "max\n");

  const std::vector<HostLimit> limits = read_host_limits(root.path());
  REQUIRE(limits.size() == 3);
  CHECK(limits[0].free == 700 * kKibibyte);
  CHECK(limits[1].name == "the cgroup /job/step");
  CHECK(limits[1].free == 9000);
  CHECK(limits[1].swap == 0);
  CHECK(limits[2].name == "the cgroup /job");
  CHECK(limits[2].free == 5500);
  CHECK(limits[2].swap == 50 * kKibibyte);
}

TEST_CASE("a container finds its version 1 limit at the root of the mount") {
  const test::ScratchFolder root;
  root.write("proc/meminfo", "MemAvailable: 700 kB\nSwapFree: 50 kB\n");
  root.write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc/inner\n0::/\n");
  root.write("proc/self/mountinfo",
             "39 36 0:35 /other /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
             "40 36 0:36 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
  root.write("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "9223372036854771712\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  root.write("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "9000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 1000\n");

  const std::vector<HostLimit> limits = read_host_limits(root.path());
  REQUIRE(limits.size() == 2);
  CHECK(limits[1].name == "the cgroup /docker/abc");
  CHECK(limits[1].free == 6000);
  CHECK(limits[1].swap == 1000);
}

TEST_CASE("a machine that tells nothing has no limit") {
  CHECK(read_host_limits(test::ScratchFolder().path()).empty());
}

}  // namespace
}  // namespace dstrain::plan
