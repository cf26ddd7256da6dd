#pragma once

#include <optional>
#include <string_view>

#include "base/dtype.h"

namespace dstrain::monitor {

/// The FLOP/s that NVIDIA states for dense products on the GPU that its driver calls `name`: on tensor cores
/// with fp32 sums for the 16-bit types, and without them for fp32. None for a GPU that is not in the table,
/// and for a slice of one.
std::optional<double> peak_flops(std::string_view name, DType dtype);

}  // namespace dstrain::monitor
