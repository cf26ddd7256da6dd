#pragma once

#include <cstddef>
#include <functional>

namespace dstrain::data {

/// The cores that this process may run on. mpirun and SLURM bind it to some of the host's.
int usable_core_count();

/// Calls `work` for each index in [0, count), in no fixed order, on the usable cores, each of which takes
/// `grain` indices at a time. Rethrows one of the calls' exceptions once all have ended.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work, std::size_t grain = 64);

}  // namespace dstrain::data
