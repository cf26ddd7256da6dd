#pragma once

#include <cstdint>

#include "plan/anatomy.h"

/// What LibTorch's CUDA allocator holds beyond the bytes that it is asked for. It takes memory from the GPU
/// in segments, which it can split but never join.
namespace dstrain::plan {

/// For one buffer that lasts the whole run: the rest of its segment, or its share of that.
std::int64_t rounding_of_buffer(std::int64_t bytes);

/// What training holds for activations whose tensors take `peak` bytes at most.
std::int64_t reserved_for_activations(const Anatomy& anatomy, std::int64_t peak);

}  // namespace dstrain::plan
