#include "engine/worker_results.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace dstrain::engine {
namespace {

using kernels::StepState;

/// The start of a worker's message. Its step statistics follow.
struct WorkerReport {
  StepState state;
  fp16::ControlFlags control_flags;
  std::int64_t labels;
};

}  // namespace

WorkerResults::WorkerResults(comm::WorkerLink& link, const fp16::StepResult& own, std::int64_t labels,
                             bool with_stats)
    : link_(&link) {
  const std::size_t stat_bytes = with_stats ? own.step_stats().size_bytes() : 0;
  const std::int64_t bytes = message_bytes(with_stats ? std::ssize(own.step_stats()) : 0);
  messages_ = at::empty({link.workers(), bytes}, at::kByte);
  ticket_ = link.submit(bytes * (link.workers() - 1), [=, flat = messages_.view(-1)](comm::Group& workers) {
    const WorkerReport report{own.state(), own.control_flags(), labels};
    auto* message = data_of<std::byte>(workers.mine(flat));
    std::memcpy(message, &report, sizeof report);
    std::ranges::copy(std::as_bytes(own.step_stats()).first(stat_bytes), message + sizeof report);
    workers.all_gather(flat);
  });
}

std::int64_t WorkerResults::message_bytes(std::int64_t stat_count) {
  return std::int64_t{sizeof(WorkerReport)} + stat_count * std::int64_t{sizeof(float)};
}

// The statistics are shares, or are only used as such, so their mean is the run's.
std::vector<StepState> WorkerResults::combine_into(fp16::StepResult& result) const {
  link_->wait(ticket_);
  std::vector<StepState> states;
  std::vector<std::int64_t> labels;
  fp16::ControlFlags flags{};
  for (const at::Tensor& message : messages_.unbind()) {
    WorkerReport report{};
    std::memcpy(&report, message.data_ptr(), sizeof report);
    states.push_back(report.state);
    labels.push_back(report.labels);
    std::ranges::transform(flags, report.control_flags, flags.begin(), std::plus());
  }
  *data_of<StepState>(result.state_bytes) = state_of_run(states, labels);
  *data_of<fp16::ControlFlags>(result.host_sums) = flags;
  if (const at::Tensor stats = messages_.slice(1, sizeof(WorkerReport)); stats.numel() > 0)
    result.stat_values = stats.contiguous().view(at::kFloat).mean(0);
  return states;
}

// The counters are those of the worker that has halted, or else of the one that updated last. The loss is the
// mean over all labels, and the norm the root mean square of the workers'. Both leave out what is not finite.
StepState state_of_run(std::span<const StepState> states, std::span<const std::int64_t> labels) {
  StepState run = std::ranges::min(states, {}, [](const StepState& state) {
    return std::pair(state.halt == kernels::Halt::kNone, state.skipped_in_a_row);
  });
  if (run.halt != kernels::Halt::kNone) return run;
  double loss = 0;
  double label_count = 0;
  double squares = 0;
  double updates = 0;
  for (std::size_t worker = 0; worker < states.size(); ++worker) {
    const StepState& state = states[worker];
    run.applied = std::max(run.applied, state.applied);
    run.loss_scale = std::min(run.loss_scale, state.loss_scale);
    if (std::isfinite(state.loss)) {
      loss += double{state.loss} * static_cast<double>(labels[worker]);
      label_count += static_cast<double>(labels[worker]);
    }
    if (!state.skipped) {
      squares += double{state.grad_norm} * state.grad_norm;
      ++updates;
    }
  }
  if (label_count > 0) run.loss = static_cast<float>(loss / label_count);
  if (updates > 0) run.grad_norm = static_cast<float>(std::sqrt(squares / updates));
  return run;
}

}  // namespace dstrain::engine
