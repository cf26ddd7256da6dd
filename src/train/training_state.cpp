#include "train/training_state.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace dstrain::train {

namespace {

kernels::StepState counters_of(const checkpoint::RunState& saved) {
  return {.attempted = saved.step,
          .applied = saved.updates,
          .inherited = saved.inherited_updates,
          .clean_in_a_row = saved.clean_in_a_row,
          .skipped_in_a_row = saved.skipped_in_a_row,
          .bad_losses_in_a_row = saved.bad_losses_in_a_row,
          .hysteresis_left = saved.hysteresis_left,
          .next_loss_scale = static_cast<float>(saved.loss_scale)};
}

checkpoint::RunState counters_to_save(const kernels::StepState& state) {
  return {.step = state.attempted,
          .updates = state.applied,
          .inherited_updates = state.inherited,
          .clean_in_a_row = state.clean_in_a_row,
          .skipped_in_a_row = state.skipped_in_a_row,
          .bad_losses_in_a_row = state.bad_losses_in_a_row,
          .hysteresis_left = state.hysteresis_left,
          .loss_scale = state.next_loss_scale};
}

}  // namespace

TrainingState TrainingState::from_saved(const checkpoint::RunState& saved, std::int64_t classes) {
  TrainingState state{.last = counters_of(saved.workers.size() == 1 ? saved.workers.front() : saved),
                      .samples = saved.samples,
                      .tokens = saved.tokens,
                      .highest_lr = static_cast<float>(saved.highest_lr),
                      .first_loss = saved.first_loss,
                      .guessing_loss = std::log(static_cast<double>(std::max<std::int64_t>(classes, 2))),
                      .blown_up_in_a_row = saved.blown_up_in_a_row};
  if (saved.workers.size() > 1)
    std::ranges::transform(saved.workers, std::back_inserter(state.workers), counters_of);
  return state;
}

checkpoint::RunState TrainingState::to_saved() const {
  checkpoint::RunState saved = counters_to_save(last);
  saved.samples = samples;
  saved.tokens = tokens;
  saved.highest_lr = highest_lr;
  saved.first_loss = first_loss;
  saved.blown_up_in_a_row = blown_up_in_a_row;
  std::ranges::transform(workers, std::back_inserter(saved.workers), counters_to_save);
  return saved;
}

void TrainingState::advance(const kernels::StepState& result, std::vector<kernels::StepState> of_workers) {
  last = result;
  workers = std::move(of_workers);
  if (!last.skipped) highest_lr = std::max(highest_lr, last.lr);
  if (first_loss == 0 && std::isfinite(last.loss)) first_loss = last.loss;
  // A loss that swings wildly may dip under the limit, so it has recovered only at half of that.
  const double threshold = blown_up_in_a_row > 0 ? loss_limit() / 2 : loss_limit();
  const bool is_blown_up = std::isfinite(last.loss) ? last.loss > threshold : blown_up_in_a_row > 0;
  blown_up_in_a_row = is_blown_up ? blown_up_in_a_row + 1 : 0;
}

}  // namespace dstrain::train
