#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/settings.h"
#include "plan/forecast.h"

/// Compares the ways to lay a job out over its hosts, by their predicted speed.
namespace dstrain::plan {

/// An algorithm that changes the result must be this many times as fast as any layout that does not.
inline constexpr double kWorthAnotherAlgorithm = 1.5;

/// Whether `layout` makes the updates that one rank would.
inline bool keeps_result(const config::Config& layout) { return !layout.compression && !layout.diloco; }

struct Candidate {
  config::Config layout;
  StepCost step;  ///< The mean over the run.
  bool fits = false;
  bool is_too_short = false;  ///< Whether the run ends before its algorithm has had the time to work.
};

struct Comparison {
  /// The config itself and the fastest form of each layout, those that keep the result first.
  std::vector<Candidate> candidates;
  std::optional<Candidate> fastest_exact;  ///< Of those that fit and keep the result.
  std::optional<Candidate> fastest_other;  ///< Of those that fit and do not.
  std::optional<Candidate> best;
};

/// Compares ZeRO's stages over all ranks and inside each host, a compressed optimizer, and DiLoCo with a
/// worker on each host. None for one rank, or unless the memory and the links between the ranks are known.
std::optional<Comparison> compare_layouts(const Planner& planner, const config::Config& config,
                                          const Speeds& speeds);

/// Names the best layout, says whether it keeps the result, and gives its flags.
std::string recommend(const Comparison& comparison, const config::Settings& settings);

}  // namespace dstrain::plan
