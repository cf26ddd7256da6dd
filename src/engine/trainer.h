#pragma once

#include "engine/job.h"

namespace dstrain::engine {

/// Trains `job` to its end, from the newest checkpoint in its folder if there is one, writes its results and
/// evaluates it. Does nothing if the folder holds it complete. Collective.
///
/// Divergence, an interruption and any other error that all ranks meet alike are thrown as a
/// comm::AgreedError, with the device closed. An error on some ranks only ends the job.
void train(const comm::World& world, Job& job);

}  // namespace dstrain::engine
