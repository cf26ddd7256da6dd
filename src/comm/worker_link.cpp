#include "comm/worker_link.h"

#include <thread>

#include "comm/mpi_calls.h"
#include "comm/watchdog/activity.h"

namespace dstrain::comm {

WorkerLink::WorkerLink(Device& device, const config::Config& config)
    : device_(&device), timeout_s_(config.train.timeout_s), debug_(config.debug) {
  queue_.submit([&device] {
    device.adopt_thread();
    mpi::poll_seldom();
  });
}

// `Marker::wait` is the main thread's: it tells the watchdog which step the rank is at.
Ticket WorkerLink::submit(std::int64_t bytes, std::function<void(Group&)> exchange) {
  bytes_submitted_ += bytes;
  const std::shared_ptr<Marker> ready = device_->mark();
  const Ticket ticket = queue_.submit([this, ready, exchange = std::move(exchange)] {
    for (activity::WaitTimer timer(timeout_s_); !ready->is_reached();) {
      if (!timer.keep_waiting()) throw timer.error();
      std::this_thread::sleep_for(mpi::kLongPause);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(debug_.collective_delay_ms));
    exchange(device_->across_workers());
  });
  if (!debug_.overlap) join();
  return ticket;
}

}  // namespace dstrain::comm
