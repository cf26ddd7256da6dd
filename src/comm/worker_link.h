#pragma once

#include <functional>

#include "comm/device/device.h"

namespace dstrain::comm {

/// Carries messages between DiLoCo's workers, on a thread of its own, for as many steps as they take.
///
/// They go from host memory over MPI. On the side stream they would hold up the worker's own collectives, and
/// NCCL can deadlock when two communicators run at once.
class WorkerLink {
 public:
  WorkerLink(Device& device, const config::Config& config);

  [[nodiscard]] int workers() const { return device_->across_workers().size(); }

  /// Queues `exchange`, which is given this rank's counterparts in all workers, and sends them `bytes`. It
  /// runs after those before it, and once the main stream has done what has been issued so far. It must hold
  /// its tensors by value. Collective.
  Ticket submit(std::int64_t bytes, std::function<void(Group&)> exchange);
  /// Both block the host, and throw what an exchange has thrown.
  void wait(Ticket ticket) { queue_.wait(ticket); }
  void join() { queue_.join(); }

  /// Of all that has been submitted, sent or not.
  [[nodiscard]] std::int64_t bytes_submitted() const { return bytes_submitted_; }

 private:
  Device* device_;
  double timeout_s_;
  config::Debug debug_;
  std::int64_t bytes_submitted_ = 0;
  WorkQueue queue_;
};

}  // namespace dstrain::comm
