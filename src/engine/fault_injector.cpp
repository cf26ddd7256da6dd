#include "engine/fault_injector.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>

namespace dstrain::engine {

FaultInjector::FaultInjector(const config::Debug& debug, int rank)
    : debug_(debug), is_fault_rank_(rank == debug.fault_rank), signal_(is_fault_rank_ ? debug.signal : 0) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"start", "loaded", "step", "evaluation", "best", "chosen", "write", "flush", "flushed", "manifest",
       "rename", "rotate", "remove", "model", "summary"});
  static_assert(kNames.size() == static_cast<std::size_t>(Point::kSummary) + 1);
  if (debug.signal == 0) return;
  const auto* name = std::ranges::find(kNames, debug.signal_point);
  if (name == kNames.end()) {
    throw InputError("debug.signal_point is \"{}\", but it must be one of {}", debug.signal_point,
                     fmt::join(kNames, ", "));
  }
  signal_point_ = static_cast<Point>(name - kNames.begin());
}

void FaultInjector::reach(Point point, std::int64_t step) {
  if (point != signal_point_ || step < debug_.signal_step) return;
  if (const int signal = signal_.exchange(0); signal != 0) static_cast<void>(std::raise(signal));
}

void FaultInjector::before_step(std::int64_t step) {
  if (is_fault_rank_ && step == debug_.error_step) throw SystemError("debug.error_step failed step {}", step);
  reach(Point::kStep, step);
  overflows_ = std::ranges::count(debug_.overflow_steps, step) > 0;
  overflow_pending_ = overflows_ && is_fault_rank_;
}

// Only one parameter overflows, so that ranks whose shards lack it must learn of it from the others.
void FaultInjector::after_backward(std::span<const params::Block> blocks, std::size_t block,
                                   zero::MicroStep at) {
  const bool doubles = debug_.wrong_gradient && block == blocks.size() / 2;
  if (!at.last || !(doubles || overflow_pending_)) return;
  for (params::ParamSet* set : blocks[block].params) {
    for (params::Param& param : set->params) {
      if (!param.grad.defined()) continue;
      if (doubles) param.grad.mul_(2);
      if (!std::exchange(overflow_pending_, false)) continue;
      param.prepare_to_add();
      param.grad.fill_(INFINITY);
    }
  }
}

void FaultInjector::after_step(std::int64_t step, zero::Units& units) const {
  if (!is_fault_rank_ || step != debug_.drift_step) return;
  units.training().front()->sweep(
      [](zero::Piece piece, const optim::Shard& shard) {
        if (piece.first == 0) shard.master[0].add_(1e-3);
      },
      /*moves_weights=*/false);
  units.finish_sweeps();
}

}  // namespace dstrain::engine
