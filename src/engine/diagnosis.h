#pragma once

#include <string>

#include "engine/loaded_job.h"

namespace dstrain::engine {

/// Explains to the user why the step that ended in `state` halted the run. It runs that step again with a
/// check after every block, which is why healthy steps need none. Collective; the engine cannot train
/// afterwards.
std::string diagnose(const comm::World& world, const Job& job, LoadedJob& loaded,
                     const kernels::StepState& state);

/// The step of the run's last update, or 0. Checkpoints before it hold weights that went on to work.
inline std::int64_t last_update_of(const kernels::StepState& state) {
  return state.attempted - state.skipped_in_a_row;
}

/// Sets aside the checkpoints of `run` whose weights are ruined, so that nothing takes them for its newest.
/// Returns a line for the diagnosis about the last good one, if there is any. For the leader.
std::string sort_out_checkpoints(const fs::path& run, const kernels::StepState& state);

}  // namespace dstrain::engine
