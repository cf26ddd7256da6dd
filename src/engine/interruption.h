#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "config/config.h"

namespace dstrain::engine {

/// From now on SIGUSR1, SIGTERM and SIGINT are only noted, but for a second SIGINT, which ends the process.
/// Safe to call before any library is initialised.
void catch_stop_signals();
/// Lets them end the process again, at once if one has been noted.
void release_stop_signals();

/// Tells one rank when it should ask the others to save and stop.
class StopWatch {
 public:
  /// Reads SLURM_JOB_END_TIME.
  explicit StopWatch(const config::Train& train);

  /// "SIGTERM", or empty if no signal has come.
  [[nodiscard]] static std::string signal();
  /// That, or the time limit that is up. `seconds_to_stop` is how long it would take from now to be done.
  [[nodiscard]] const std::string& reason(double seconds_to_stop);

 private:
  using Seconds = std::chrono::duration<double>;
  using Time = std::chrono::time_point<std::chrono::steady_clock, Seconds>;

  Time launch_;
  double time_limit_s_;
  std::optional<double> allotment_s_;  ///< From the launch to the end of SLURM's job.
  std::string reason_;
};

}  // namespace dstrain::engine
