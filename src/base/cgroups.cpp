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

bool lists(const std::string& list, const std::string& controller) {
  return ("," + list + ",").find("," + controller + ",") != std::string::npos;
}

/// cgroups(7): a line is "number:controllers:path", and version 2 has no controllers there.
std::optional<fs::path> own_cgroup(const fs::path& root, bool is_v2, const std::string& controller) {
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (is_v2 ? controllers.empty() : lists(controllers, controller)) return path;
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
std::vector<Cgroup> own_cgroups(const fs::path& root, const std::string& controller) {
  constexpr std::size_t kFewestFields = 10;
  std::vector<Cgroup> cgroups;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream words(line);
    const std::vector<std::string> mount{std::istream_iterator<std::string>(words), {}};
    if (mount.size() < kFewestFields) continue;
    const std::string& type = mount[mount.size() - 3];
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && (type != "cgroup" || !lists(mount.back(), controller))) continue;
    const std::optional<fs::path> own = own_cgroup(root, is_v2, controller);
    if (!own) continue;
    const fs::path top = root / fs::path(mount[4]).relative_path();
    fs::path below = own->lexically_relative(mount[3]);
    if (below == "." || below.string().starts_with("..")) below.clear();
    for (; !below.empty(); below = below.parent_path())
      cgroups.push_back({top / below, mount[3] / below, is_v2});
    cgroups.push_back({top, mount[3], is_v2});
  }
  return cgroups;
}

std::optional<int> cpu_quota(const fs::path& root) {
  double cores = HUGE_VAL;
  for (const Cgroup& cgroup : own_cgroups(root, "cpu"))
    cores = std::min(cores, cores_of(cgroup.folder, cgroup.is_v2));
  return std::isinf(cores) ? std::nullopt : std::optional(static_cast<int>(std::ceil(cores)));
}

}  // namespace dstrain
