#pragma once

#include "simulator/kernels/host_kernel.h"

namespace dstrain::simulator {

/// Where element `index` is in a grid or a block of this size.
inline Dim position_in(Dim size, std::int64_t index) {
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

void set_block_size(Dim size);

/// Runs `body` in each thread of the block that `built_ins` describes. A thread runs alone until it meets a
/// shuffle or a barrier, and a warp until it meets a barrier, so a missing barrier gives a wrong answer every
/// time. Fails if only some of the threads reach one.
void run_threads(void (*body)(void* const* arguments), void* const* arguments);

}  // namespace dstrain::simulator
