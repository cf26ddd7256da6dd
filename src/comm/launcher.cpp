#include "comm/launcher.h"

#include <charconv>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace dstrain::comm {
namespace {

bool is_set(const char* name) { return std::getenv(name) != nullptr; }

/// 0 if it is not set to one.
std::int64_t number_in(const char* name) {
  const char* value = std::getenv(name);
  const std::string_view text = value != nullptr ? value : "";
  std::int64_t number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

}  // namespace

// The innermost launcher counts. Under mpirun in a SLURM job, the step's tasks are mpirun's daemons.
Launcher::Launcher() {
  constexpr const char* kOwnLauncher =
      "Start it with the mpirun of the Open MPI that dstrain was built with, or with srun --mpi=pmix";
  constexpr const char* kPmix =
      "Use srun --mpi=pmix, or mpirun inside the job. For one rank in an interactive shell, use mpirun -np 1";
  const bool is_mpirun = is_set("OMPI_COMM_WORLD_SIZE");
  serves_mpi_ = is_mpirun || (is_set("PMIX_RANK") && !is_set("SLURM_PTY_PORT"));
  if (!is_mpirun) {
    for (const auto& [variable, advice] :
         {std::pair("SLURM_STEP_NUM_TASKS", kPmix), std::pair("PMI_SIZE", kOwnLauncher)}) {
      if (const std::int64_t processes = number_in(variable); processes > 0)
        count_ = {variable, processes, advice};
    }
  }
  may_have_peers_ = is_mpirun || is_set("PMIX_RANK") || (count_ ? count_->processes > 1 : is_set("PMI_RANK"));
}

void Launcher::check_world_size(int ranks) const {
  if (!count_ || count_->processes == ranks) return;
  throw InputError("the launcher started {} processes ({}), but MPI joins only {} of them. {}",
                   count_->processes, count_->variable, ranks, count_->advice);
}

}  // namespace dstrain::comm
