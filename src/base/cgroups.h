#pragma once

#include <optional>

#include "base/files.h"

namespace dstrain {

/// The cores' worth of time that this process may use, rounded up: the least that its cgroup or any above it
/// allows, in version 1 or 2. None if none sets a limit. /proc and /sys are looked for under `root`.
std::optional<int> cpu_quota(const fs::path& root = "/");

}  // namespace dstrain
