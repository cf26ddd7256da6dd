#pragma once

#include "config/settings.h"
#include "plan/forecast.h"

/// Looks for a ZeRO stage at which a job would be faster.
namespace dstrain::plan {

struct FasterStage {
  int stage = 0;
  int slower_stage = 0;
  double step_ms = 0;   ///< An estimate, at `stage`.
  double saved_ms = 0;  ///< The same.
  /// Each KEY=VALUE for --set that turns the user's config into it.
  std::vector<std::string> overrides;

  /// A sentence that ends with the flags.
  [[nodiscard]] std::string describe() const;
};

/// The stage that is worth changing `layout` to, if `layout` fits and there is one that the job allows and
/// that fits too. Unless the links' speed is known, it is one that sends no more, so that no link can undo
/// the gain.
std::optional<FasterStage> faster_stage(const Planner& planner, const config::Settings& settings,
                                        const config::Config& layout, const Speeds& speeds);

}  // namespace dstrain::plan
