#include "data/parallel.h"

#include <sched.h>

#include <algorithm>
#include <exception>
#include <thread>

namespace dstrain::data {

int usable_core_count() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::thread::hardware_concurrency());
}

void parallel_for(std::size_t count, const std::function<void(std::size_t)>& work, std::size_t grain) {
  const auto threads =
      static_cast<int>(std::clamp<std::size_t>((count + grain - 1) / grain, 1, usable_core_count()));
  std::exception_ptr failure;  // An exception may not leave an OpenMP region.
#pragma omp parallel for schedule(dynamic, grain) num_threads(threads)
  for (std::size_t index = 0; index < count; ++index) {
    try {
      work(index);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace dstrain::data
