#pragma once

#include <cmath>
#include <map>

#include "comm/tensors.h"
#include "compress/one_bit_adam.h"

namespace dstrain::compress {

/// 0/1 Adam: 1-bit Adam that refreshes the variance ever more seldom up to freeze_step, and afterwards takes
/// local steps between exchanges. A rank's *drift* is what its local steps have added since the last
/// exchange.
class ZeroOneAdam : public OneBitAdam {
 public:
  explicit ZeroOneAdam(const zero::UpdateContext& context) : OneBitAdam(context) {
    for (const CompressedUnit& unit : compressed_)
      drift_[&unit] = at::zeros({2, unit.unit().spec().shard_size}, unit.shard().master.options());
  }

  void use_local_weights() override { switch_weights(/*local=*/true); }
  void use_synchronized_weights() override { switch_weights(/*local=*/false); }

  [[nodiscard]] std::vector<zero::ExtraState> extra_state() const override {
    std::vector<zero::ExtraState> all = OneBitAdam::extra_state();
    if (!drift_.empty()) all.push_back({"drift.stretch", local_steps_, true});
    for (const CompressedUnit& unit : compressed_) {
      const params::Segment first = unit.unit().layout().segments(0, unit.unit().size()).front();
      all.push_back({first.tensor->name + ".drift", drift_.at(&unit).view(-1), true});
    }
    return all;
  }

 protected:
  void update_compressed(Exchange exchange) override {
    if (exchange == Exchange::kGradientSigns) return OneBitAdam::update_compressed(exchange);
    if (exchange == Exchange::kVarianceRefresh) return refresh_variance_and_step();
    take_local_step();
    exchange == Exchange::kDriftSigns ? average_drift() : write_weights(/*local=*/true);
  }

 private:
  /// Sums over the local steps since the last exchange.
  struct LocalSteps {
    float rates;     ///< Of the learning rates.
    float momentum;  ///< With `mean`, the drift that a constant gradient of 1 would have made.
    float mean;
  };
  [[nodiscard]] LocalSteps& local_steps() const { return *data_of<LocalSteps>(local_steps_); }

  /// One rank may have all of a gradient, so its drift may reach the mean's limit times the ranks.
  [[nodiscard]] kernels::Drift drift_of(const CompressedUnit& unit, float rates) const {
    const at::Tensor& drift = drift_.at(&unit);
    return {data_of<float>(drift[0]), data_of<float>(drift[1]), rates, unit.replicas()};
  }

  void refresh_variance_and_step() {
    const std::int64_t steps = step_.applied - schedule_.last_variance_update(step_.applied - 1);
    for (const CompressedUnit& unit : compressed_)
      unit.launch(kernels::RefreshMoments{unit.view(), step_, context_.config.optimizer.beta2, steps});
    prepare_preconditioners(step_.applied);
    for (const CompressedUnit& unit : compressed_)
      unit.launch(kernels::MomentumStep{unit.view(), step_size()});
  }

  void take_local_step() {
    prepare_preconditioners(step_.applied);
    const kernels::StepSize size = step_size();
    LocalSteps& sums = local_steps();
    sums.rates += size.rate;
    sums.momentum = step_.beta1 * sums.momentum + step_.one_minus_beta1;
    sums.mean = std::lerp(sums.mean, sums.momentum, sums.rates == 0 ? 1.0F : size.rate / sums.rates);
    for (const CompressedUnit& unit : compressed_)
      unit.launch(kernels::AddToDrift{unit.view(), drift_of(unit, sums.rates), step_, unit.replicas(), size});
  }

  /// Ends the local steps. One message serves for the weights and the momentum, whose ratio is known if the
  /// gradient is steady.
  void average_drift() {
    const LocalSteps sums = std::exchange(local_steps(), {});
    average([&](const CompressedUnit& unit) { return SignAllReduce::Input{drift_.at(&unit)[1]}; },
            [&](const CompressedUnit& unit, const kernels::SignMessages& mean) {
              unit.launch(kernels::ReadDrift{unit.view(), mean, sums.rates, sums.momentum / sums.mean,
                                             sums.rates == 0 ? 0.0F : step_size().rate / sums.rates});
              drift_.at(&unit).zero_();
            });
  }

  void switch_weights(bool local) {
    if (local_steps().rates == 0 || local == has_local_weights_) return;
    prepare_preconditioners(context_.config.compression->freeze_step);
    write_weights(local);
  }

  /// Sets the working weights to the masters, plus this rank's drift if `local`.
  void write_weights(bool local) {
    for (const CompressedUnit& unit : compressed_)
      unit.launch(kernels::ApplyDrift{unit.view(), drift_of(unit, local ? local_steps().rates : 0.0F)});
    has_local_weights_ = local;
  }

  std::map<const CompressedUnit*, at::Tensor> drift_;  ///< The two arrays of `kernels::Drift`.
  at::Tensor local_steps_ = at::zeros({sizeof(LocalSteps) / sizeof(float)}, at::kFloat);
  bool has_local_weights_ = false;
};

}  // namespace dstrain::compress
