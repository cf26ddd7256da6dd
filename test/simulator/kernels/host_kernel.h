#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

/// dstrain's CUDA kernels, compiled a second time by the host compiler. This is all that their sources see of
/// the simulator, through include/cuda_runtime.h.
namespace dstrain::simulator {

struct Dim {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;

  [[nodiscard]] std::int64_t count() const { return std::int64_t{x} * y * z; }
};

/// CUDA's built-in variables, for the thread that is running.
struct BuiltIns {
  Dim thread;
  Dim block;
  Dim block_size;
  Dim grid_size;
};
extern BuiltIns built_ins;

void block_barrier();
/// Returns the `bits` of the lane in this warp whose number differs by an exclusive or with `lane_mask`.
std::uint64_t shuffle_xor(std::uint64_t bits, int lane_mask);

struct HostKernel {
  const char* type_name;  ///< Mangled, of a type that has the kernel as its template argument.
  const char* file;
  std::vector<std::size_t> argument_bytes;
  void (*run_thread)(void* const* arguments);
};

/// Each kernel that a source file launches is added before `main`. Returns true.
bool add_host_kernel(HostKernel kernel);

struct MatchedKernel {
  const HostKernel* host = nullptr;  ///< Null for a library's kernel.
  std::string name;                  ///< Short enough for a message.
  int most_threads = 1024;           ///< In a block.
};

/// Finds the kernel that nvcc gave this name. Fails for one of dstrain's that was not compiled for the host.
MatchedKernel match_kernel(const char* mangled_name);

}  // namespace dstrain::simulator
