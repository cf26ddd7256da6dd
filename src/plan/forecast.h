#pragma once

#include <nlohmann/json_fwd.hpp>

#include "plan/planner.h"
#include "plan/timeline.h"

/// Predicts a job's traffic and step time: on more ranks, and under the compressed optimizers.
namespace dstrain::plan {

/// A smaller speed-up is within the prediction's error, and not worth a change of optimizer or stage.
inline constexpr double kWorthwhile = 1.1;

/// What the user knows of the machines' speed.
struct Speeds {
  Network network;                   ///< Without the speed of its links, the report predicts no scaling.
  std::optional<double> compute_ms;  ///< A step as configured, if it never waited for the network.
  std::string gpu_name;
};

/// The compressed optimizer that stands for `type`, which is itself if it is one. Only Adam and LAMB have
/// one.
std::optional<config::Optimizer::Type> compressed_form_of(config::Optimizer::Type type);

/// `config` under a compressed optimizer, at stage 0 unless it has hybrid sharding.
config::Config with_compression(config::Config config, config::Optimizer::Type type);

/// The report's "prediction" and "compression", and any "assumptions" about the run. Traffic is exact. Times
/// are predictions, and are left out unless the links' speed is known.
nlohmann::ordered_json forecast(const Planner& planner, const config::Config& config, const Speeds& speeds);

/// What any prediction of a time takes for granted, in sentences.
std::vector<std::string> assumptions_of_times(const Planner& planner, const config::Config& config,
                                              const Speeds& speeds);

/// A typical step of each of `layouts` of `config`.
std::vector<StepCost> predict_steps(const Planner& planner, const config::Config& config,
                                    const Speeds& speeds, const std::vector<config::Config>& layouts);

/// The mean step of a whole run in a `layout` of `config`, with any warm-up of its optimizer.
StepCost predict_mean_step(const Planner& planner, const config::Config& config, const Speeds& speeds,
                           const config::Config& layout);

}  // namespace dstrain::plan
