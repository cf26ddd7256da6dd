#pragma once

#include <memory>

#include "comm/group.h"
#include "comm/world.h"

namespace dstrain::comm {

/// All ranks, over MPI. Sums are taken in fp32 and in rank order whatever type travels, so they are
/// repeatable. Where no watchdog does better, a collective that stands still for `timeout_s` throws
/// SystemError.
std::unique_ptr<Group> make_mpi_group(const World& world, double timeout_s);

}  // namespace dstrain::comm
