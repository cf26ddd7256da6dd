#include "comm/mpi_calls.h"

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/units.h"

namespace dstrain::comm::mpi {
namespace {

std::mutex lock;
std::atomic<int> pending;
thread_local bool polls_seldom = false;

bool completes(MPI_Request& request, const std::function<bool()>& keeps_waiting) {
  using namespace std::chrono_literals;
  const auto began = std::chrono::steady_clock::now();
  for (int done = 0;;) {
    call([&] { return MPI_Test(&request, &done, MPI_STATUS_IGNORE); });
    if (done != 0) return true;
    if (!keeps_waiting()) return false;
    const auto waited = std::chrono::steady_clock::now() - began;
    if (polls_seldom || waited >= 1s) {
      std::this_thread::sleep_for(kLongPause);
    } else if (waited >= 200us) {
      std::this_thread::sleep_for(50us);
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace

void poll_seldom() { polls_seldom = true; }

void call(const std::function<int()>& action) {
  const std::scoped_lock guard(lock);
  const int status = action();
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw SystemError("MPI failed: {}", text.data());
}

bool finish(std::span<MPI_Request> requests, activity::WaitTimer& timer) {
  ++pending;
  for (MPI_Request& request : requests) {
    if (!completes(request, [&] { return timer.keep_waiting(); })) return false;
    timer.restart();
    activity::note_progress();
  }
  --pending;
  return true;
}

bool finishes_within(double timeout_s, const std::function<int(MPI_Request*)>& start) {
  activity::RunningClock clock;
  MPI_Request request = MPI_REQUEST_NULL;
  ++pending;
  call([&] { return start(&request); });
  if (!completes(request, [&] { return clock.read(1) <= timeout_s; })) return false;
  --pending;
  return true;
}

bool is_busy() { return pending > 0; }

int count(std::int64_t bytes) {
  if (bytes > std::numeric_limits<int>::max()) {
    throw SystemError("a message of {} is more than MPI can send at once", format_bytes(bytes));
  }
  return static_cast<int>(bytes);
}

}  // namespace dstrain::comm::mpi
