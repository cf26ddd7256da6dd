#pragma once

#include <nlohmann/json_fwd.hpp>

#include "base/files.h"

namespace dstrain::report {

/// What the page shows of a run's confusion.json: "labels", each class's "totals" and "right" answers, and
/// the commonest "mistakes" as [true class, predicted class, count], the largest first. Throws InputError for
/// a damaged file.
nlohmann::json read_confusion(const fs::path& file);

}  // namespace dstrain::report
