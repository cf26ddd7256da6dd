#pragma once

#include "compress/exchange_schedule.h"
#include "plan/estimate.h"
#include "plan/network.h"

namespace dstrain::plan {

/// How long a rank computes, in seconds.
struct ComputeTimes {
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
  double bytes_leaving_host = 0;  ///< That all of a host's ranks send to other hosts.

  void add(const StepCost& other, double times = 1) {
    bytes += std::llround(times * static_cast<double>(other.bytes));
    seconds += times * other.seconds;
    bytes_leaving_host += times * other.bytes_leaving_host;
  }
};

/// Simulates one step of a job's `zero::Schedule`: the model on one stream, the collectives in turn on
/// another, and each wait between them. Without a compressed optimizer, `exchange` is `kWarmUp`. Under DiLoCo
/// it is the mean step of a round.
StepCost simulate_step(const PlannedJob& job, compress::Exchange exchange, const ComputeTimes& times = {},
                       const Network& network = {});

/// The kind of step that is simulated in place of a whole run: one that sends signs, if the run has any.
compress::Exchange typical_exchange(const config::Config& config);

}  // namespace dstrain::plan
