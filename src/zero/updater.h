#pragma once

#include <map>

#include "zero/units.h"

namespace dstrain::zero {

/// Takes an optimizer over the shards, so that it acts on whole tensors however they are cut.
class Updater {
 public:
  /// `units` must be prepared for training.
  Updater(const config::Config& config, Units& units, comm::Device& device);

  /// Applies the step to `units`, some or all of those that train. Under offload `state` is on the host, and
  /// so is the work. Collective.
  void update(std::span<Unit* const> units, const kernels::StepState* state);

  /// LAMB's sums of the last update, as the optimizer's findings for `unit`.
  [[nodiscard]] const at::Tensor& norms_of(const Unit& unit) const { return norms_of_.at(&unit); }

 private:
  void measure_norms(std::span<Unit* const> units, const kernels::StepState* state);
  void update_matrices(Unit& unit, const kernels::StepState* state);
  void run_collective(std::function<void()> collective);

  optim::Optimizer optimizer_;
  Units* units_;
  comm::Device* device_;
  at::ScalarType matrix_precision_;
  at::Tensor norms_;  ///< Of all tensors, where the masters are.
  std::map<const Unit*, at::Tensor> norms_of_;
  at::Tensor directions_;  ///< Room for the largest unit, on the device.
};

}  // namespace dstrain::zero
