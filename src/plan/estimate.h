#pragma once

#include <cstdint>
#include <functional>

#include "models/model.h"
#include "zero/schedule.h"

/// What one rank of a job needs of memory and disk, worked out from sizes alone.
namespace dstrain::plan {

/// All that an estimate needs besides the config, and that stays the same when the layout changes.
struct Workload {
  const models::Model* model = nullptr;
  nn::Backend backend = nn::Backend::kCpu;
  /// The largest micro-batch of training, and of evaluation. That has no rows if there is none.
  std::function<params::BatchShape(const config::Config&)> training_shape;
  std::function<params::BatchShape(const config::Config&)> evaluation_shape;
  std::function<nn::Extent()> mean_sample;  ///< Of training.
  std::int64_t resident_data = 0;           ///< Bytes that a GPU holds a copy of.
  std::int64_t process = 0;                 ///< Resident bytes of the program, its libraries and its data.
  std::int64_t shared = 0;  ///< The part of `process` that a host holds once for all its ranks.

  [[nodiscard]] bool on_gpu() const { return backend != nn::Backend::kCpu; }
};

/// A workload in the layout that a config gives it. It refers to both.
struct PlannedJob {
  PlannedJob(const config::Config& layout, const Workload& work);

  /// What each block allocates for a micro-batch of this shape.
  [[nodiscard]] std::vector<nn::BlockFootprint> footprints(const params::BatchShape& batch,
                                                           bool training) const {
    return workload.model->footprints({batch, config.precision.parameters, workload.backend, training});
  }
  [[nodiscard]] bool recomputes(std::size_t block) const {
    return config.recomputes && block >= schedule.first_training_block && block + 1 < blocks.size();
  }

  const config::Config& config;
  const Workload& workload;
  comm::Mesh mesh;
  zero::Schedule schedule;
  params::BatchShape shape;                ///< The largest micro-batch of training,
  std::vector<nn::BlockFootprint> blocks;  ///< and what that takes.
};

inline bool sends_gradients(const zero::UnitSpec& unit) {
  return unit.set->trains() && unit.policy.communicates();
}
/// The bytes of a whole unit as signs and scales.
std::int64_t sign_bytes(const zero::UnitSpec& unit);
/// The tensors that Muon orthogonalises.
std::vector<const params::TensorSpec*> trained_matrices(const zero::UnitSpec& unit);

/// One rank's peak, in bytes, from loading the weights to saving and evaluating them.
struct Estimate {
  bool on_gpu = false;
  // On the device that computes, which may be the CPU.
  std::int64_t weights = 0;
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;    ///< Master weights, moments and whatever else it carries along.
  std::int64_t activations = 0;  ///< With the scratch of operations, of evaluation and of saving.
  std::int64_t buffers = 0;      ///< For communication, cuBLAS, resident data and the allocator's rounding.
  std::int64_t workspaces = 0;   ///< An allowance for cuDNN, which sizes its own on the GPU at hand.
  // On the host.
  std::int64_t offloaded = 0;  ///< With DiLoCo's messages.
  std::int64_t staging = 0;    ///< The copy that a checkpoint is written from.
  std::int64_t process = 0;
  std::int64_t shared = 0;  ///< See `Workload`.
  // On disks.
  std::int64_t optimizer_file = 0;
  std::int64_t weights_file = 0;
  // In train.output_dir, for all ranks together.
  std::int64_t checkpoint = 0;  ///< One, if the run saves.
  std::int64_t best = 0;        ///< The best model, if the run keeps one.
  std::int64_t output = 0;      ///< The most that its checkpoints and its models take at once.

  [[nodiscard]] std::int64_t computing() const {
    return weights + gradients + optimizer + activations + buffers + workspaces;
  }
  [[nodiscard]] std::int64_t device() const { return on_gpu ? computing() : 0; }
  [[nodiscard]] std::int64_t host() const {
    return process + offloaded + staging + (on_gpu ? 0 : computing());
  }
  [[nodiscard]] std::int64_t disk() const { return optimizer_file + weights_file; }
};

inline std::int64_t ranks_of(const config::Config& config) {
  return config.batch.global / (config.batch.micro * config.batch.accumulation);
}

/// Adds up what training would allocate. Its cost does not depend on the sizes.
Estimate estimate(const config::Config& config, const Workload& workload);

}  // namespace dstrain::plan
