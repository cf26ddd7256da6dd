#pragma once

#include "commands.h"

namespace dstrain::app {

/// The command line's request, with the trained model that it means as model.pretrained: that of
/// --checkpoint, which is a checkpoint, a model, a run or a cached hub name, or else that of the config's
/// run. A run that is not finished stands for its newest intact checkpoint. With no config, the run's own is
/// used. A model that dstrain saved has its own tokenizer, and its own lengths unless the request gives them.
/// Collective over `world`.
config::Request with_trained_model(const Arguments& arguments,
                                   const comm::World& world = comm::World::alone());

}  // namespace dstrain::app
