#include "monitor/step_times.h"

#include "base/log.h"

namespace dstrain::monitor {

void StepTimes::record(const StepRecord& step) {
  if (!step.breakdown) return;
  sum_.forward_ms += step.breakdown->forward_ms;
  sum_.backward_ms += step.breakdown->backward_ms;
  sum_.reduce_ms += step.breakdown->reduce_ms;
  sum_.update_ms += step.breakdown->update_ms;
  steps_ += 1;
  // The first step pays for starting libraries, so it has a line of its own.
  const bool at_an_end = step.step == 1 || step.step == total_steps_;
  if (!at_an_end && (steps_per_print_ == 0 || step.step % steps_per_print_ != 0)) return;
  log::info(
      "time (ms) | fwd: {:.2f} | bwd: {:.2f} | bwd_inner: {:.2f} | bwd_allreduce: {:.2f} | step: {:.2f}",
      sum_.forward_ms / steps_, (sum_.backward_ms + sum_.reduce_ms) / steps_, sum_.backward_ms / steps_,
      sum_.reduce_ms / steps_, sum_.update_ms / steps_);
  sum_ = {};
  steps_ = 0;
}

}  // namespace dstrain::monitor
