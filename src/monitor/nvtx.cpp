#include "monitor/nvtx.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

void dstrain::monitor::nvtx::push(const char* name) { nvtxRangePushA(name); }
void dstrain::monitor::nvtx::pop() { nvtxRangePop(); }
#else
void dstrain::monitor::nvtx::push(const char* /*name*/) {}
void dstrain::monitor::nvtx::pop() {}
#endif
