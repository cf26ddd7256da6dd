#pragma once

#include <array>
#include <span>

#include "comm/device/device.h"
#include "comm/tensors.h"
#include "kernels/step_state.h"

namespace dstrain::fp16 {

/// Numbers from each rank's host, which the step's all-reduce sums along with the loss. With them the ranks
/// agree on when to save and stop, at no further collective.
using ControlFlags = std::array<double, std::extent_v<decltype(kernels::StepTotals::control_flags)>>;

/// A host copy of what a step decided. It may be read once the device has finished copying it.
struct StepResult {
  at::Tensor state_bytes;
  at::Tensor stat_values;
  at::Tensor host_sums;

  [[nodiscard]] kernels::StepState state() const { return *data_of<kernels::StepState>(state_bytes); }
  [[nodiscard]] std::span<const float> step_stats() const {
    return {data_of<float>(stat_values), static_cast<std::size_t>(stat_values.numel())};
  }
  [[nodiscard]] ControlFlags control_flags() const { return *data_of<ControlFlags>(host_sums); }
};

/// Owns the step state on the device (loss scale, counters, learning rate) and issues the kernels that change
/// it. No call waits for the device.
class StepControl {
 public:
  /// `step_stat_count` is how many values the model adds up over a step.
  StepControl(const config::Config& config, std::int64_t step_stat_count, comm::Device& device);

  /// A device address.
  [[nodiscard]] const kernels::StepState* state() const { return data_of<kernels::StepState>(state_); }
  void set_state(const kernels::StepState& state);

  /// The device address of the model's step statistics. They are summed over the ranks with the loss and the
  /// norm, in the same all-reduce.
  [[nodiscard]] float* step_stats() const { return data_of<float>(step_stats_); }
  void clear_step_stats() { step_stats_.zero_(); }
  /// Sets this rank's values for the next step. It cannot be captured.
  void set_control_flags(const ControlFlags& values);

  /// Adds up a micro-batch's `losses`, each multiplied by the device value `weight`. Returns their gradient:
  /// that weight times the loss scale.
  at::Tensor record_loss(const at::Tensor& losses, const float* weight, bool first_of_step);

  /// Decides overflow, clipping and the learning rate, from this rank's shares of the squared gradient norm.
  /// Collective within a worker: each of DiLoCo's decides for itself.
  void plan_update(const at::Tensor& gradient_squares);

  /// Starts copying the result to the host. Read it once the main stream has got this far.
  [[nodiscard]] StepResult fetch_result() const;

 private:
  [[nodiscard]] at::Tensor control_flags() const;

  kernels::StepRules rules_;
  comm::Device* device_;
  bool communicates_;
  at::Tensor state_;
  at::Tensor totals_;  ///< Doubles: `StepTotals`, then room for the step statistics.
  at::Tensor step_stats_;
  at::Tensor loss_grad_;
};

}  // namespace dstrain::fp16
