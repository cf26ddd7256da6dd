#pragma once

#include <cmath>
#include <map>

#include "comm/tensors.h"
#include "compress/one_bit_adam.h"

namespace dstrain::compress {

/// 1-bit LAMB: 1-bit Adam with each tensor's step scaled by a trust ratio that it learns in the warm-up.
class OneBitLamb : public OneBitAdam {
 public:
  explicit OneBitLamb(const zero::UpdateContext& context) : OneBitAdam(context) {
    for (const zero::Unit* unit : context.units.training()) {
      trust_[unit] = at::zeros({unit->layout().tensor_count(), sizeof(kernels::Trust) / sizeof(float)},
                               at::dtype(at::kFloat).device(context.device.torch_device()));
    }
  }

  [[nodiscard]] std::vector<zero::ExtraState> extra_state() const override {
    std::vector<zero::ExtraState> all = OneBitAdam::extra_state();
    for (const zero::Unit* unit : context_.units.training()) {
      for (const params::Segment& tensor : unit->layout().segments(0, unit->size()))
        all.push_back({tensor.tensor->name + ".trust", trust_.at(unit)[tensor.number], false});
    }
    return all;
  }

 protected:
  void update_uncompressed(std::span<zero::Unit* const> units) override {
    OneBitAdam::update_uncompressed(units);
    const auto correction = static_cast<float>(std::sqrt(variance_correction(step_.applied)));
    for (const zero::Unit* unit : units) track_trust(*unit, plain_.norms_of(*unit), correction, {});
  }

  // The first pass measures the step, and the second takes it.
  void apply_signs(const CompressedUnit& unit, const kernels::SignMessages& mean) override {
    const auto decay = static_cast<float>(context_.config.optimizer.weight_decay);
    const at::Tensor norms = unit.sum_by_tensor([&](kernels::SumPair* of_chunks) {
      unit.launch(kernels::ReadSigns{unit.view(), mean, step_.beta1, {1, decay}, of_chunks});
    });
    const at::Tensor factors = at::empty({norms.size(0)}, norms.options().dtype(at::kFloat));
    track_trust(unit.unit(), norms, 1, factors);
    const float rate = step_.lr * step_.first_moment_correction / std::sqrt(step_.second_moment_correction);
    unit.launch(
        kernels::ReadSigns{unit.view(), mean, step_.beta1, {rate, rate * decay, data_of<float>(factors)}});
  }

 private:
  void track_trust(const zero::Unit& unit, const at::Tensor& norms, float correction,
                   const at::Tensor& factors) {
    kernels::launch(stream_of(norms),
                    kernels::TrackTrust{data_of<kernels::SumPair>(norms), norms.size(0),
                                        context_.config.optimizer, *context_.config.compression, correction,
                                        data_of<kernels::Trust>(trust_.at(&unit)), data_of<float>(factors)});
  }

  std::map<const zero::Unit*, at::Tensor> trust_;  ///< A `kernels::Trust` for each tensor.
};

}  // namespace dstrain::compress
