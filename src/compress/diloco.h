#pragma once

#include <memory>

#include "compress/change_all_reduce.h"
#include "kernels/diloco.h"
#include "zero/update_strategy.h"

namespace dstrain::compress {

/// Streaming DiLoCo. Each worker trains its own weights with the `inner` strategy. Every `inner_steps` steps
/// it sends how far a fragment of them has moved from the shared weights, and `delay` steps later the
/// workers' mean change takes an outer step with Nesterov momentum.
///
/// Exchanges follow the steps attempted, so they need no wait for the device, and a worker that skips an
/// update still takes part. The masters are the worker's own weights while it trains, and the shared ones
/// while it is evaluated or saved: the two change places, so no other code knows of them.
class Diloco final : public zero::UpdateStrategy {
 public:
  /// The masters are taken for the shared weights, and for the worker's.
  Diloco(const zero::UpdateContext& context, std::unique_ptr<zero::UpdateStrategy> inner);

  void use_local_weights() override;
  [[nodiscard]] bool reduces_gradients() const override { return inner_->reduces_gradients(); }
  [[nodiscard]] at::Tensor gradient_squares(const at::Tensor& reduced, zero::MicroStep at) const override {
    return inner_->gradient_squares(reduced, at);
  }
  void update_on_device() override { inner_->update_on_device(); }
  void update_from_host(const WaitForDecision& wait) override;

  void use_synchronized_weights() override;
  void warm_up(const std::function<void(zero::MicroStep)>& dry_run) override { inner_->warm_up(dry_run); }
  void continue_from(const kernels::StepState& state) override;
  [[nodiscard]] std::vector<zero::ExtraState> extra_state() const override;
  [[nodiscard]] bool has_frozen_variance() const override { return inner_->has_frozen_variance(); }

 private:
  struct Exchanged {
    Fragment fragment;
    std::vector<zero::Unit*> units;
    ChangeAllReduce reduce;
  };
  /// Running statistics, such as BatchNorm's. The shared ones are the workers' mean.
  struct Statistics {
    at::Tensor in_use;
    at::Tensor own;  ///< The worker's, while the shared ones are in use.
  };

  void send(Exchanged& exchanged);
  void apply(Exchanged& exchanged, kernels::OuterRule rule, bool with_momentum = true);
  void finish_run();
  void swap_weights();
  void average_statistics();
  [[nodiscard]] kernels::OuterRule outer_rule(bool is_delayed) const;
  [[nodiscard]] at::Tensor message_of(const zero::Unit& unit) const;

  zero::UpdateContext context_;
  config::Diloco options_;
  std::unique_ptr<zero::UpdateStrategy> inner_;
  std::vector<Exchanged> fragments_;
  std::vector<Statistics> statistics_;
  at::Tensor scratch_;  ///< Bytes for the message about a whole shard, where the masters are.
  std::int64_t step_ = 0;
  bool has_shared_weights_ = true;  ///< In the masters.
};

}  // namespace dstrain::compress
