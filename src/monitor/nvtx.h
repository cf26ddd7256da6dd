#pragma once

/// Named ranges of the calling thread's time, for Nsight. They cost next to nothing with no profiler
/// attached, and are nothing in a build that lacks NVTX's headers.
namespace dstrain::monitor::nvtx {

void push(const char* name);
void pop();

}  // namespace dstrain::monitor::nvtx
