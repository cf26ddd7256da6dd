#pragma once

#include "simulator/device/options.h"

namespace dstrain::simulator {

/// Whether a file that nvcc compiled has code that the card can run: machine code for its major version and
/// no later minor one, or PTX for no later version. `wrapper` is what `__cudaRegisterFatBinary` was given.
bool has_code_for(const Card& card, const void* wrapper);

}  // namespace dstrain::simulator
