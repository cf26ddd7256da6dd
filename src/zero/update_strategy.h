#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/worker_link.h"
#include "zero/sharded_optimizer.h"

/// The interface through which the engine updates the weights, and its two plain implementations. The
/// compressed optimizers and DiLoCo, in src/compress, are the others.
namespace dstrain::zero {

/// A tensor that checkpoints hold for a strategy, besides masters and moments. Its starting value is
/// a valid one to resume from.
struct ExtraState {
  std::string name;
  at::Tensor values;  ///< fp32, on the device or the host.
  /// Whether it is this rank's own, and means nothing on another rank count. If not, all ranks that have the
  /// name have the same values.
  bool per_rank = false;
};

/// What a strategy is built from. All of it outlives the strategy.
struct UpdateContext {
  const config::Config& config;
  Units& units;                     ///< Prepared for training.
  const kernels::StepState* state;  ///< On the device.
  comm::Device& device;
  comm::WorkerLink* link = nullptr;  ///< Only under DiLoCo.
};

/// Turns a step's gradients into new weights. A step makes the first five calls in their order. Every call
/// has a default, and a strategy may wrap another by passing the calls on. Those that update, warm up,
/// continue or switch weights are collective.
class UpdateStrategy {
 public:
  /// Blocks the host until the device has worked out whether the step is skipped, its clipping and its
  /// learning rate, and returns those.
  using WaitForDecision = std::function<kernels::StepState()>;

  virtual ~UpdateStrategy() = default;

  /// Switches to this rank's own weights, where ranks differ between exchanges as in 0/1 Adam and DiLoCo.
  virtual void use_local_weights() {}
  /// Whether backward is to sum this step's gradients over the ranks.
  [[nodiscard]] virtual bool reduces_gradients() const { return true; }
  /// This rank's terms of the squared gradient norm, given those of the units that backward has reduced. May
  /// be captured.
  [[nodiscard]] virtual at::Tensor gradient_squares(const at::Tensor& reduced, MicroStep /*at*/) const {
    return reduced;
  }
  /// Issues the work that reads the step's decision on the device. May be captured.
  virtual void update_on_device() {}
  /// Issues the work that the host can issue only after reading that decision. Never captured.
  virtual void update_from_host(const WaitForDecision& /*wait*/) {}

  /// Switches to the weights as all ranks last agreed on them, for evaluation and saving.
  virtual void use_synchronized_weights() {}
  /// Before any capture: has `dry_run` run each kind of micro-batch that only this strategy has, and connects
  /// its collectives.
  virtual void warm_up(const std::function<void(MicroStep)>& /*dry_run*/) {}
  /// Sets the counters to those of a saved step, or of inherited moments.
  virtual void continue_from(const kernels::StepState& /*state*/) {}
  [[nodiscard]] virtual std::vector<ExtraState> extra_state() const { return {}; }
  /// Whether the last update used a frozen variance, as a compressed optimizer does after freeze_step.
  [[nodiscard]] virtual bool has_frozen_variance() const { return false; }
};

/// The usual update: kernels on the device, which do nothing in a skipped step. The host never waits.
class DeviceUpdate : public UpdateStrategy {
 public:
  explicit DeviceUpdate(const UpdateContext& context)
      : context_(context), optimizer_(context.config, context.units, context.device) {}

  void update_on_device() override { optimizer_.update(context_.units.training(), context_.state); }

 private:
  UpdateContext context_;
  ShardedOptimizer optimizer_;
};

/// ZeRO-Offload's update: the host waits for the decision, and runs the optimizer itself.
class OffloadedUpdate : public UpdateStrategy {
 public:
  explicit OffloadedUpdate(const UpdateContext& context)
      : context_(context), optimizer_(context.config, context.units, context.device) {}

  void update_from_host(const WaitForDecision& wait) override {
    const kernels::StepState step = wait();
    if (!step.skipped) optimizer_.update(context_.units.training(), &step);
  }

 private:
  UpdateContext context_;
  ShardedOptimizer optimizer_;
};

}  // namespace dstrain::zero
