#pragma once

#include <cuda_runtime_api.h>

#include <string>

/// Values for LibTorch's CUDA kernels, which cannot run here. An operator's real CUDA host code runs first,
/// with its checks and allocations. If that launches a kernel, the operator's CPU version is queued in its
/// place, on the same memory.
namespace dstrain::simulator::aten {

/// Notes a launch by the innermost operator that this thread is in. Fails outside any.
void note_launch(const std::string& kernel, cudaStream_t stream);

}  // namespace dstrain::simulator::aten
