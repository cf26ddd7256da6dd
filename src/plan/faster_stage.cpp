#include "plan/faster_stage.h"

#include <algorithm>

#include "plan/advice.h"

namespace dstrain::plan {
namespace {

using config::Config;

/// Less than this is lost among the costs that the estimate leaves out, such as launches.
constexpr double kLeastSavedSeconds = 0.5e-3;
/// The stages pad their buffers differently, and LAMB's shards exchange their norms.
constexpr double kSameTraffic = 1.01;

/// `layout`, and then the same at each other stage that it may have.
std::vector<Config> with_other_stages(const Config& layout) {
  std::vector<Config> all = {layout};
  for (int stage = Planner::lowest_stage(layout); stage <= Planner::highest_stage(layout); ++stage) {
    if (stage == layout.zero.stage) continue;
    all.emplace_back(layout).zero.stage = stage;
    if (stage == 0) all.back().zero.group_size = 0;
  }
  return all;
}

/// On a GPU of unknown size, only what needs no more than `present` is sure to fit.
bool fits_in_place_of(const Planner& planner, const Config& present, const Config& other) {
  return planner.fits(other) &&
         (planner.knows_capacity() || planner.estimate(other).device() <= planner.estimate(present).device());
}

}  // namespace

std::string FasterStage::describe() const {
  return fmt::format("ZeRO stage {} is estimated to be {:.1f} ms a step faster than stage {}{}{}", stage,
                     saved_ms, slower_stage,
                     slower_stage == 0 ? ", where every rank updates all the weights" : "",
                     overrides.empty() ? ". The config has it already." : ":\n  " + flags_of(overrides));
}

std::optional<FasterStage> faster_stage(const Planner& planner, const config::Settings& settings,
                                        const Config& layout, const Speeds& speeds) {
  if (ranks_of(layout) == 1 || planner.capacity().fit(planner.estimate(layout)) == Fit::kNo)
    return std::nullopt;
  const std::vector<Config> layouts = with_other_stages(layout);
  const std::vector<StepCost> steps = predict_steps(planner, settings.config(), speeds, layouts);
  // A higher stage must beat a lower one by as much as the first must beat `layout`.
  std::size_t best = 0;
  for (std::size_t i = 1; i < layouts.size(); ++i) {
    const double limit =
        std::min(steps[best].seconds / kWorthwhile, steps[best].seconds - kLeastSavedSeconds);
    const bool sends_more =
        static_cast<double>(steps[i].bytes) > kSameTraffic * static_cast<double>(steps[0].bytes);
    if (steps[i].seconds <= limit && (speeds.network.knows_link() || !sends_more) &&
        fits_in_place_of(planner, layout, layouts[i]))
      best = i;
  }
  if (best == 0) return std::nullopt;
  return FasterStage{.stage = layouts[best].zero.stage,
                     .slower_stage = layout.zero.stage,
                     .step_ms = 1000 * steps[best].seconds,
                     .saved_ms = 1000 * (steps[0].seconds - steps[best].seconds),
                     .overrides = overrides_for(settings, layouts[best])};
}

}  // namespace dstrain::plan
