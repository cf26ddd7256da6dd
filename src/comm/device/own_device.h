#pragma once

#include "comm/device/device.h"

namespace dstrain::comm {

/// A device for work that this rank does `alone`, with its share of the GPUs or the cores that all of `ranks`
/// have. Collective over those.
std::unique_ptr<Device> open_own_device(const World& ranks, const World& alone, const config::Config& config);

}  // namespace dstrain::comm
