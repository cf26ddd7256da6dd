#include "base/cgroups.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace dstrain {
namespace {

bool lists_cpu(const std::string& list) { return ("," + list + ",").find(",cpu,") != std::string::npos; }

/// cgroups(7): a line is "number:controllers:path", and version 2 has no controllers there.
std::optional<fs::path> own_cgroup(const fs::path& root, bool is_v2) {
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (is_v2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return std::nullopt;
}

double cores_of(const fs::path& cgroup, bool is_v2) {
  double quota = 0;  // Stays 0 for "max", and version 1 has -1.
  double period = 0;
  if (is_v2) {
    std::ifstream(cgroup / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

}  // namespace

// proc(5): field 4 of a mount is the cgroup that is mounted, and field 5 where. The type, the source and the
// options come last.
std::optional<int> cpu_quota(const fs::path& root) {
  constexpr std::size_t kFewestFields = 10;
  double cores = HUGE_VAL;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream words(line);
    const std::vector<std::string> mount{std::istream_iterator<std::string>(words), {}};
    if (mount.size() < kFewestFields) continue;
    const std::string& type = mount[mount.size() - 3];
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && (type != "cgroup" || !lists_cpu(mount.back()))) continue;
    fs::path cgroup = root / fs::path(mount[4]).relative_path();
    cores = std::min(cores, cores_of(cgroup, is_v2));
    for (const fs::path& name : own_cgroup(root, is_v2).value_or("").lexically_relative(mount[3])) {
      if (name == "..") break;
      cores = std::min(cores, cores_of(cgroup /= name, is_v2));
    }
  }
  return std::isinf(cores) ? std::nullopt : std::optional(static_cast<int>(std::ceil(cores)));
}

}  // namespace dstrain
