#include "comm/collective_log.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/units.h"
#include "comm/watchdog/activity.h"

namespace dstrain::comm {
namespace {

/// In the order of `Collective`.
constexpr std::array<std::string_view, 4> kNames = {"all_reduce", "reduce_scatter", "all_gather",
                                                    "all_to_all"};

/// DeepSpeed has several names for most kinds: all_gather_into_tensor, all_gather_base, allgather_fn.
bool is_name_of(std::string name, std::size_t kind) {
  std::string own(kNames[kind]);
  std::erase(name, '_');
  std::erase(own, '_');
  return name.starts_with(own);
}

double gigabits_per_s(std::int64_t bytes, double ms) {
  return ms > 0 ? 8e-6 * static_cast<double>(bytes) / ms : 0;
}

}  // namespace

CollectiveLog::CollectiveLog(Device& device, const config::Monitors::Collectives& options)
    : device_(&device), verbose_(options.verbose), opened_(device.mark()) {
  if (!options.only) return;
  for (Total& total : totals_) total.is_wanted = false;
  for (const std::string& name : *options.only) {
    std::size_t kind = 0;
    while (kind < kNames.size() && !is_name_of(name, kind)) ++kind;
    if (kind < kNames.size()) {
      totals_[kind].is_wanted = true;
    } else {
      log::warn("comms_logger.prof_ops names \"{}\", but dstrain's collectives are {}", name,
                fmt::join(kNames, ", "));
    }
  }
}

void CollectiveLog::record(Collective kind, std::int64_t bytes, const std::function<void()>& run) {
  const auto index = static_cast<std::size_t>(kind);
  if (!totals_[index].is_wanted) return run();
  std::unique_ptr<Marker> began = device_->mark();
  run();
  pending_.push_back({index, bytes, activity::step(), std::move(began), device_->mark()});
  add_finished_calls();
}

void CollectiveLog::record_on_host(Collective kind, std::int64_t bytes, const std::function<void()>& run) {
  const auto now_ms = [&] {
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - opened_on_host_)
        .count();
  };
  const auto index = static_cast<std::size_t>(kind);
  const std::int64_t step = activity::step();
  const double began_ms = now_ms();
  run();
  if (totals_[index].is_wanted) add(index, bytes, step, began_ms, now_ms() - began_ms);
}

void CollectiveLog::add_finished_calls() {
  for (; !pending_.empty() && pending_.front().ended->is_reached(); pending_.pop_front()) {
    const Call& call = pending_.front();
    add(call.kind, call.bytes, call.step, call.began->ms_since(*opened_), call.ended->ms_since(*call.began));
  }
}

void CollectiveLog::add(std::size_t kind, std::int64_t bytes, std::int64_t step, double from_ms, double ms) {
  const std::scoped_lock lock(totals_mutex_);
  Total& total = totals_[kind];
  ++total.calls;
  total.bytes += bytes;
  total.ms += ms;
  if (verbose_) {
    log::info("comm: step {} {} sent {} bytes in {:.3f} ms, from {:.3f} ms", step, kNames[kind],
              format_count(bytes), ms, from_ms);
  }
}

void CollectiveLog::report() {
  if (!pending_.empty()) pending_.back().ended->wait();
  add_finished_calls();
  const std::scoped_lock lock(totals_mutex_);
  if (std::ranges::all_of(totals_, [](const Total& total) { return total.calls == 0; }))
    return log::info("comms_logger: there were no collectives to report");
  log::info("{:<20} {:>10} {:>20} {:>12} {:>10} {:>8}", "rank 0's collectives", "calls", "bytes sent",
            "total ms", "mean ms", "Gbit/s");
  for (std::size_t kind = 0; kind < totals_.size(); ++kind) {
    const Total& total = totals_[kind];
    if (total.calls == 0) continue;
    log::info("{:<20} {:>10} {:>20} {:>12.1f} {:>10.3f} {:>8.3f}", kNames[kind], format_count(total.calls),
              format_count(total.bytes), total.ms, total.ms / static_cast<double>(total.calls),
              gigabits_per_s(total.bytes, total.ms));
  }
}

}  // namespace dstrain::comm
