#pragma once

#include "compress/timetable.h"
#include "plan/anatomy.h"
#include "plan/network.h"

namespace dstrain::plan {

/// How long a rank computes, in seconds.
struct Pace {
  struct Block {
    double forward = 0;
    double backward = 0;
  };
  std::vector<Block> blocks;  ///< For one micro-batch. Empty if only the bytes matter.
  double update = 0;
  double update_with_signs = 0;
};

struct StepCost {
  std::int64_t bytes = 0;  ///< That a rank sends.
  double seconds = 0;
};

/// Plays one step as `Engine::step` and `zero::Units` issue it: the model on one stream, the collectives in
/// turn on another, and each wait between them. Without a compressed optimizer, `exchange` is `kWarmUp`.
StepCost play_step(const Anatomy& anatomy, compress::Exchange exchange, const Pace& pace = {},
                   const Network& network = {});

/// What speaks for a run's steps: one that sends signs, unless there is none.
compress::Exchange usual_exchange(const config::Config& config);

}  // namespace dstrain::plan
