#pragma once

#include "engine/engine.h"

namespace dstrain::train {

/// Checks, by checksum, that the ranks' copies of the replicated tensors are equal: working weights,
/// statistics, and masters and moments that have replicas. If they differ, all ranks throw an error that
/// names the rank and the tensors. The weights must have been gathered. Collective.
void check_replicas(const comm::World& world, const config::Config& config, engine::Engine& engine,
                    comm::Device& device, std::int64_t step);

}  // namespace dstrain::train
