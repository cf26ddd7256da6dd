#pragma once

#include <span>
#include <vector>

#include "comm/worker_link.h"
#include "fp16/step_control.h"

namespace dstrain::engine {

/// One step's results of all of DiLoCo's workers, on their way to every rank. No step waits for them: the
/// training loop reads them a few steps late.
class WorkerResults {
 public:
  /// Starts sending `own`, whose loss is a mean over `labels`. The step statistics go only if `with_stats`.
  /// Collective.
  WorkerResults(comm::WorkerLink& link, const fp16::StepResult& own, std::int64_t labels, bool with_stats);

  /// The size of one worker's results, with this many step statistics.
  static std::int64_t message_bytes(std::int64_t stat_count);

  /// Waits for them. Makes `result` the whole run's, the same on all ranks, and returns each worker's state.
  std::vector<kernels::StepState> combine_into(fp16::StepResult& result) const;

 private:
  comm::WorkerLink* link_;
  at::Tensor messages_;  ///< Bytes, a row for each worker.
  comm::Ticket ticket_{};
};

/// The state of a run whose workers are in `states`, after a step in which they had `labels`. The step counts
/// as skipped only if all skipped it, and the run as halted if any has halted.
kernels::StepState state_of_run(std::span<const kernels::StepState> states,
                                std::span<const std::int64_t> labels);

}  // namespace dstrain::engine
