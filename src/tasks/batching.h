#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/sample_order.h"
#include "params/block.h"
#include "tasks/task.h"

namespace dstrain::tasks {

struct StepPlan {
  std::int64_t step = 0;  ///< From 1.
  std::vector<MicroBatch> micro_batches;
  // Of the global batch.
  std::vector<std::int64_t> samples;
  std::int64_t tokens = 0;
  std::int64_t labels = 0;
  // Of this worker's share of it, which is all of it without DiLoCo.
  std::int64_t worker_tokens = 0;
  std::int64_t worker_labels = 0;
};

/// Divides each global batch among ranks and micro-batches, as the task's `Batching` asks. Every rank
/// computes the whole assignment, so they agree without a message. DiLoCo's workers get consecutive runs of
/// the batch, whatever their own layout.
class Batcher {
 public:
  struct Layout {
    int rank = 0;
    int ranks = 1;
    /// Round token counts up to a few sizes, the same on all ranks, so that a few graphs serve every step.
    bool buckets = false;
  };

  Batcher(const config::Config& config, const Task& task, Layout layout);

  [[nodiscard]] StepPlan training_step(std::int64_t step) const;
  /// The largest shape among the run's first steps.
  [[nodiscard]] params::BatchShape largest_training_shape() const;

  [[nodiscard]] std::int64_t evaluation_passes() const;
  [[nodiscard]] MicroBatch evaluation_pass(std::int64_t index) const;

  /// The largest `Task::input_size` of any micro-batch.
  [[nodiscard]] std::int64_t input_capacity() const;

 private:
  /// This rank's passes over `samples`, which the ranks of `among` share.
  [[nodiscard]] std::vector<MicroBatch> assign(Split split, std::span<const std::int64_t> samples,
                                               Layout among, std::int64_t passes,
                                               std::int64_t capacity) const;
  [[nodiscard]] params::BatchShape shape_for(std::int64_t rows, std::int64_t capacity) const;

  const config::Config* config_;
  const Task* task_;
  Batching batching_;
  Layout layout_;
  std::int64_t eval_capacity_;  ///< Samples in one evaluation pass of one rank.
};

}  // namespace dstrain::tasks
