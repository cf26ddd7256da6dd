#pragma once

#include <optional>

#include "job/job.h"
#include "monitor/run_folder.h"

namespace dstrain::train {

/// Decides which evaluation is a run's best, and when train.patience has run out. For the leader.
///
/// No checkpoint holds this state. The best evaluation is recorded in the change that puts its model in
/// place, and those since are counted in metrics.jsonl. So after a resume the best may be of a step that is
/// yet to be repeated. It stands until another beats it, and patience counts only the evaluations after it,
/// which gives the choices of a run that was never interrupted.
class BestChoice {
 public:
  /// Goes on from what `folder` holds, once that has been rolled back to the attempt's first step.
  BestChoice(const job::Job& job, const monitor::RunFolder& folder);

  /// Takes in an evaluation. Returns whether it is the new `best`, whose model is then to be written.
  bool consider(std::int64_t step, const tasks::Evaluation& evaluation);

  [[nodiscard]] const std::optional<monitor::Best>& best() const { return best_; }
  [[nodiscard]] bool is_out_of_patience() const { return patience_ > 0 && evaluations_since_ >= patience_; }

 private:
  /// The metric, negated if lower is better. NaN if the evaluation lacks it.
  [[nodiscard]] double merit_of(const tasks::Evaluation& evaluation) const;

  bool is_on_;
  std::int64_t patience_;
  config::Score metric_;
  std::optional<monitor::Best> best_;
  std::int64_t evaluations_since_ = 0;
};

/// Tells the user where the best model of the run in `folder` is.
void announce_best(const fs::path& folder, const monitor::Best& best);

}  // namespace dstrain::train
