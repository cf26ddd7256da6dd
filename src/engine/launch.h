#pragma once

#include <memory>
#include <optional>

#include "checkpoint/reader.h"
#include "engine/job.h"
#include "monitor/run_folder.h"

namespace dstrain::engine {

/// One job's turn at a run: its hold on the run's folder, and where it takes over.
struct Launch {
  std::unique_ptr<monitor::RunFolder> folder;  ///< Only the leader has it.
  std::string name;                            ///< The same on all ranks, and no other launch's.
  std::optional<checkpoint::Reader> resumed;   ///< Verified, and of this very run.
  std::vector<std::int64_t> damaged;           ///< The steps of newer checkpoints.

  [[nodiscard]] std::optional<checkpoint::RunState> resumed_state() const {
    return resumed ? std::optional(resumed->manifest().state) : std::nullopt;
  }
};

/// Locks train.output_dir, works out what is left to do there, and makes `job` continue it. If nothing is, it
/// says so and returns none. It changes no result, and refuses a folder that holds another run. Collective.
std::optional<Launch> open_launch(const comm::World& world, Job& job);

/// Clears the folder for a new run, or takes it back to the checkpoint. Returns whether the checkpoint's step
/// has been evaluated. For the leader, once it is certain that training can start.
bool prepare_folder(const Launch& launch, const Job& job);

}  // namespace dstrain::engine
