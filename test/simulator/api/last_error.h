#pragma once

#include <cuda_runtime_api.h>

namespace dstrain::simulator {

/// Makes `error` the thread's last, and returns it. Only for errors that a correct program may meet, such as
/// a full card. A broken rule ends the process instead.
cudaError_t report(cudaError_t error);

}  // namespace dstrain::simulator
