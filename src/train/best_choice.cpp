#include "train/best_choice.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "job/catalog.h"
#include "job/identity.h"
#include "monitor/metrics_file.h"
#include "monitor/progress.h"

namespace dstrain::train {
namespace {

config::Score score_named(const std::string& name, const config::Config& config) {
  const std::vector<config::Score>& scores = job::task_of(config.model).schema.scores;
  const auto score = std::ranges::find(scores, name, &config::Score::name);
  return score != scores.end() ? *score : scores.front();
}

/// The best evaluation of earlier attempts, if its model is still there and its scores can be compared.
std::optional<monitor::Best> earlier_best(const job::Job& job, const monitor::RunFolder& folder) {
  std::optional<monitor::Best> best = folder.best();
  if (!best || job.task().sample_count(tasks::Split::kEval) == 0) return std::nullopt;
  const std::string place = (folder.path() / monitor::kBestFolder).string();
  if (!folder.owns_best_weights()) {
    log::warn("the weights of step {} are gone from {}, so the best model is chosen afresh", best->step,
              place);
    return std::nullopt;
  }
  if (folder.record().best_evaluation != job::fingerprint_of_evaluation(job)) {
    log::warn("{} was chosen on other evaluation data, so the next evaluation replaces it", place);
    return std::nullopt;
  }
  return best;
}

std::int64_t count_evaluations_after(std::int64_t step, const fs::path& metrics) {
  std::int64_t count = 0;
  monitor::read_metrics(
      metrics, {.on_step = [](const monitor::StepRecord& /*step*/) {},
                .on_evaluation = [&](std::int64_t at,
                                     const tasks::Evaluation& /*scores*/) { count += at > step ? 1 : 0; }});
  return count;
}

}  // namespace

// A run that has a best model goes on choosing without train.eval_every, since its last evaluation counts.
BestChoice::BestChoice(const job::Job& job, const monitor::RunFolder& folder)
    : is_on_(job.config().train.eval_every > 0 || folder.best()),
      patience_(job.config().train.patience),
      best_(earlier_best(job, folder)) {
  const std::string& asked = job.config().train.best_metric;
  metric_ = score_named(asked.empty() && best_ ? best_->metric : asked, job.config());
  if (!best_) return;
  if (best_->metric != metric_.name) {
    log::warn("the best model so far was chosen by {}. From here on it is compared by {}", best_->metric,
              metric_.name);
  }
  if (patience_ > 0) evaluations_since_ = count_evaluations_after(best_->step, folder.metrics_file());
}

double BestChoice::merit_of(const tasks::Evaluation& evaluation) const {
  for (const auto& [name, score] : evaluation.scores) {
    if (name == metric_.name) return metric_.better == config::Score::Better::kLower ? -score : score;
  }
  return NAN;
}

bool BestChoice::consider(std::int64_t step, const tasks::Evaluation& evaluation) {
  const double merit = merit_of(evaluation);
  if (!is_on_ || !std::isfinite(merit)) return false;
  if (best_) {
    const double to_beat = merit_of(best_->eval);
    if (merit < to_beat || (merit == to_beat && step >= best_->step)) {
      if (step > best_->step) ++evaluations_since_;
      return false;
    }
  }
  best_ = {step, metric_.name, evaluation};
  evaluations_since_ = 0;
  return true;
}

void announce_best(const fs::path& folder, const monitor::Best& best) {
  log::info("the best model by {} is in {}, from step {}: {}", best.metric,
            (folder / monitor::kBestFolder).string(), best.step, monitor::describe(best.eval));
}

}  // namespace dstrain::train
