#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "base/files.h"

namespace dstrain::report {

/// All that the page shows of each run: `History`'s curves, and "name", "path", "written" (seconds since
/// 1970), "config" (values as text, by dotted key), "summary" (empty unless it is up to date), any
/// "confusion" and "notes". A run may be going on or damaged, which is warned of. Throws InputError for a
/// folder that holds no run.
nlohmann::json read_runs(std::span<const fs::path> folders);

}  // namespace dstrain::report
