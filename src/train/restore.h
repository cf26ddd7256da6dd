#pragma once

#include "checkpoint/reader.h"
#include "engine/engine.h"
#include "job/job.h"

namespace dstrain::train {

/// Loads the optimizer's state into an engine that is prepared for training: from the `resumed` checkpoint if
/// there is one, or else from train.init_from, if set. Returns the counters to go on from, with those of
/// each worker, even if there is only one. Collective.
checkpoint::RunState restore_optimizer(const comm::World& world, const job::Job& job,
                                       const checkpoint::Reader* resumed, engine::Engine& engine,
                                       comm::Device& device);

}  // namespace dstrain::train
