#pragma once

#include "engine/launch.h"

namespace dstrain::engine {

/// Scores a finished run's model on the job's evaluation data, in place of the score that the run has.
/// Collective.
void rescore(const comm::World& world, Job& job, comm::Device& device, const Launch& launch);

}  // namespace dstrain::engine
