#include "engine/phases.h"

#include <array>
#include <utility>

#include "monitor/nvtx.h"

namespace dstrain::engine {
namespace {

using monitor::Breakdown;

struct Account {
  const char* name;
  double Breakdown::* ms;
};

const Account& account_of(Phase phase) {
  static constexpr std::array kAccounts = {
      Account{"forward", &Breakdown::forward_ms}, Account{"backward", &Breakdown::backward_ms},
      Account{"reduce", &Breakdown::reduce_ms}, Account{"update", &Breakdown::update_ms}};
  return kAccounts.at(static_cast<std::size_t>(phase));
}

}  // namespace

Phases::Phases(comm::Device& device, bool timed) : device_(&device), timed_(timed) {}

void Phases::begin(Phase phase) {
  if (std::exchange(in_phase_, true)) monitor::nvtx::pop();
  monitor::nvtx::push(account_of(phase).name);
  if (timed_) boundaries_.push_back({phase, device_->mark()});
}

void Phases::end() {
  if (!std::exchange(in_phase_, false)) return;
  monitor::nvtx::pop();
  if (timed_) boundaries_.push_back({std::nullopt, device_->mark()});
}

std::optional<Breakdown> Phases::breakdown() const {
  if (!timed_) return std::nullopt;
  Breakdown breakdown;
  for (std::size_t index = 1; index < boundaries_.size(); ++index) {
    const Boundary& from = boundaries_[index - 1];
    if (from.begins)
      breakdown.*account_of(*from.begins).ms += boundaries_[index].marker->ms_since(*from.marker);
  }
  return breakdown;
}

}  // namespace dstrain::engine
