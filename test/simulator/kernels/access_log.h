#pragma once

#include "simulator/device/work.h"

/// The memory that a kernel touches. Kernels are compiled with -fsanitize=thread, which makes them report
/// each access, and these functions take the place of that sanitizer's runtime. An access to pageable host
/// memory fails, and so does a misaligned one.
namespace dstrain::simulator::access_log {

void begin(bool undoes_writes);
Accesses end();

}  // namespace dstrain::simulator::access_log
