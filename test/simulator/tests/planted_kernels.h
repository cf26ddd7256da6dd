#pragma once

#include <cstdint>

/// Kernels with faults, and one without. Like dstrain's they are compiled by nvcc for the program, and by the
/// host compiler for the simulator.
namespace dstrain::test {

enum class Planted : std::uint8_t {
  kNothing,         ///< Reverses each block's values, through shared memory.
  kMissingBarrier,  ///< The same without the barrier.
  kPartialBarrier,  ///< Only the first warp reaches it.
  kMisalignedLoad,
};

/// Its launch bound is 256 threads.
void reverse(Planted fault, const float* in, float* out, unsigned blocks, unsigned threads, void* stream);

}  // namespace dstrain::test
