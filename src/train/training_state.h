#pragma once

#include <algorithm>
#include <vector>

#include "checkpoint/manifest.h"
#include "kernels/step_state.h"

namespace dstrain::train {

/// The host's record of a run so far: all that a checkpoint holds besides tensors. It also notices a loss
/// that has blown up but is still finite, which no overflow check sees.
struct TrainingState {
  /// `classes` is the most that a prediction chooses among. A single one of `saved.workers` is the run's
  /// state.
  static TrainingState from_saved(const checkpoint::RunState& saved, std::int64_t classes);
  [[nodiscard]] checkpoint::RunState to_saved() const;

  /// Takes in the next step's result, and those of DiLoCo's workers if it has several.
  void advance(const kernels::StepState& result, std::vector<kernels::StepState> of_workers = {});

  /// The last step whose result has been read.
  [[nodiscard]] std::int64_t step() const { return last.attempted; }
  /// The last step that updated the weights, or 0.
  [[nodiscard]] std::int64_t last_update() const { return last.attempted - last.skipped_in_a_row; }
  /// Returns N such that checkpoints before step N are good: a later step updated them, at a normal loss.
  [[nodiscard]] std::int64_t good_before() const {
    return std::min(last_update(), step() - blown_up_in_a_row);
  }
  /// The loss that counts as blown up: ten times the first step's, or that of random guessing if that is
  /// more.
  [[nodiscard]] double loss_limit() const { return 10 * std::max(first_loss, guessing_loss); }

  kernels::StepState last;                  ///< A copy of the device's state after `step()`.
  std::vector<kernels::StepState> workers;  ///< The same of each worker, if there are several.
  std::int64_t samples = 0;                 ///< Both count the steps issued, which may be ahead of `step()`.
  std::int64_t tokens = 0;
  float highest_lr = 0;  ///< Among the updates applied.
  double first_loss = 0;
  double guessing_loss = 0;
  std::int64_t blown_up_in_a_row = 0;  ///< Steps since the loss passed the limit, until it recovers.
};

}  // namespace dstrain::train
