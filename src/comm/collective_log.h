#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "comm/collective.h"
#include "comm/device/device.h"

namespace dstrain::comm {

/// comms_logger: the calls, bytes and time of each kind of collective, on this rank. Time is taken on the
/// side stream and read later, so that logging makes nothing wait.
class CollectiveLog {
 public:
  /// Warns of names in prof_ops that dstrain has no collective for.
  CollectiveLog(Device& device, const config::Monitors::Collectives& options);

  /// Calls `run`, which issues a collective that sends `bytes`. For the side stream.
  void record(Collective kind, std::int64_t bytes, const std::function<void()>& run);
  /// The same for one that blocks the calling thread, which may be any.
  void record_on_host(Collective kind, std::int64_t bytes, const std::function<void()>& run);
  /// Prints the totals. The side stream must have been joined.
  void report();

 private:
  struct Total {
    bool is_wanted = true;
    std::int64_t calls = 0;
    std::int64_t bytes = 0;
    double ms = 0;
  };
  struct Call {
    std::size_t kind;
    std::int64_t bytes;
    std::int64_t step;
    std::unique_ptr<Marker> began;
    std::unique_ptr<Marker> ended;
  };

  void add_finished_calls();
  void add(std::size_t kind, std::int64_t bytes, std::int64_t step, double from_ms, double ms);

  Device* device_;
  bool verbose_;
  std::unique_ptr<Marker> opened_;
  std::chrono::steady_clock::time_point opened_on_host_ = std::chrono::steady_clock::now();
  std::mutex totals_mutex_;
  std::array<Total, 4> totals_;
  std::deque<Call> pending_;
};

}  // namespace dstrain::comm
