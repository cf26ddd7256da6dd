#pragma once

#include <mpi.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>

#include "comm/watchdog/activity.h"

/// The only way into MPI after start-up. The main thread and the CPU's side thread both communicate, so every
/// call takes one lock (which is all that MPI_THREAD_SERIALIZED asks), and nothing blocks while holding it.
namespace dstrain::comm::mpi {

inline constexpr double kForever = std::numeric_limits<double>::infinity();

/// The sleep between two polls of a wait that is expected to be long.
inline constexpr std::chrono::microseconds kLongPause{500};

/// Makes all the calling thread's waits long ones, so that it leaves the cores to the threads that compute.
void poll_seldom();

/// Makes one call that does not wait for other ranks. Throws SystemError if it fails.
void call(const std::function<int()>& action);

/// Waits for nonblocking operations, sleeping rather than spinning, since ranks often outnumber cores. Each
/// one that ends restarts `timer`. Returns false if that runs out; their buffers must then outlive the
/// process.
[[nodiscard]] bool finish(std::span<MPI_Request> requests, activity::WaitTimer& timer);

/// The same for one operation, which `start` begins, with a limit that no watchdog lifts.
[[nodiscard]] bool finishes_within(double timeout_s, const std::function<int(MPI_Request*)>& start);

/// Whether any thread has an operation pending.
bool is_busy();

/// A byte count as MPI's int. Throws SystemError beyond 2 GiB.
int count(std::int64_t bytes);

}  // namespace dstrain::comm::mpi
