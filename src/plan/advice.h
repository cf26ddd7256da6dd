#pragma once

#include "config/settings.h"
#include "plan/planner.h"

/// A planner's results in words, and as flags to paste.
namespace dstrain::plan {

std::string_view name_of(config::Offload::Device tier);
/// Of Adam, LAMB or a compressed optimizer.
std::string_view name_of(config::Optimizer::Type type);
/// "stage 3 in groups of 8, optimizer on cpu, recomputed".
std::string name_of(const config::Config& layout);
/// The same after any algorithm that changes the result: "DiLoCo with 4 workers at stage 1".
std::string full_name_of(const config::Config& layout);

/// Each KEY=VALUE for --set that turns `config` into `layout`.
std::vector<std::string> overrides_between(const config::Config& config, const config::Config& layout);
/// The same for the user's config. They also switch off the keys that its stage ignores and `layout`'s would
/// not.
std::vector<std::string> overrides_for(const config::Settings& settings, const config::Config& layout);
/// The same as a command line has them.
std::string flags_of(const std::vector<std::string>& overrides);

/// "4 ranks need 9.0 GiB (9663676416 bytes) of memory, and the host has 8.0 GiB (8589934592 bytes) free".
std::string describe_need(const Pool& pool, const Estimate& estimate);

/// "train.output_dir needs up to 4.1 GiB, for the model and checkpoints of 1.2 GiB each".
std::string describe_output(const Estimate& estimate);

/// An indented line for each of `Planner::remedies`, each after a newline, with what it needs of `pool`.
std::string list_remedies(const Planner& planner, const config::Config& config, const Pool& pool);

/// Answers "do I need ZeRO, and which stage?", given `Planner::pick`.
std::string answer(const config::Config& config, const std::optional<config::Config>& pick);

}  // namespace dstrain::plan
