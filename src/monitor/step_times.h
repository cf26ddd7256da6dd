#pragma once

#include <cstdint>

#include "monitor/records.h"

namespace dstrain::monitor {

/// The log lines of wall_clock_breakdown, in DeepSpeed's form. Each has the means of the steps since the
/// last.
class StepTimes {
 public:
  StepTimes(std::int64_t total_steps, std::int64_t steps_per_print)
      : total_steps_(total_steps), steps_per_print_(steps_per_print) {}

  void record(const StepRecord& step);

 private:
  std::int64_t total_steps_;
  std::int64_t steps_per_print_;
  Breakdown sum_;
  double steps_ = 0;
};

}  // namespace dstrain::monitor
