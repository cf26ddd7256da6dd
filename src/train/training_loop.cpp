#include "train/training_loop.h"

#include "base/log.h"
#include "job/identity.h"
#include "job/weights.h"
#include "train/replica_check.h"
#include "train/restore.h"
#include "train/train.h"

namespace dstrain::train {
namespace {

/// How far the host may get ahead of the device. All ranks read a step's result at the same point in the run,
/// so all act on it alike.
constexpr std::size_t kStepsAhead = 2;

/// How many steps late results are read. Those of DiLoCo's workers queue behind a fragment on its way.
std::size_t result_delay(const config::Config& config, const comm::Device& device) {
  if (config.diloco && config.diloco->workers > 1) return kStepsAhead + config.diloco->delay;
  return device.runs_ahead() ? kStepsAhead : 0;
}

bool is_at_interval(std::int64_t interval, std::int64_t step) {
  return interval > 0 && step > 0 && step % interval == 0;
}

bool is_save_step(const config::Checkpoints& saving, std::int64_t step) {
  return is_at_interval(saving.every_steps, step) ||
         (saving.enabled && is_at_interval(saving.keep_every, step));
}

}  // namespace

TrainingLoop::TrainingLoop(const comm::World& world, job::Job& job, comm::Device& device, Attempt& attempt,
                           engine::FaultInjector& faults, bool takes_snapshots)
    : world_(world),
      job_(job),
      config_(job.config()),
      device_(device),
      attempt_(attempt),
      faults_(faults),
      takes_snapshots_(takes_snapshots),
      loaded_(world, job, device, attempt.resumed ? &*attempt.resumed : nullptr) {}

void TrainingLoop::run() {
  start();
  const config::Train& train = config_.train;
  const std::int64_t first = state_.step() + 1;
  const std::int64_t last =
      train.stop_after_step > 0 ? std::min(train.stop_after_step, train.steps) : train.steps;
  for (std::int64_t step = first; step <= last && !is_out_of_patience_; ++step) {
    issue(step);
    read_results(step > first ? result_delay(config_, device_) : 0);
    const bool evaluates = is_at_interval(train.eval_every, step);
    const bool saves = is_save_step(config_.checkpoints, step) || step == last;
    if (evaluates || saves || must_save() || must_stop()) read_results(0);
    if (step == train.steps) break;
    if (must_stop() && step < last) interrupt();
    if (step == last) fail_on(checks_.check_last_weights());
    if (saves || must_save()) save();
    if (evaluates) evaluate(/*is_final=*/false);
  }
  last < train.steps && !is_out_of_patience_ ? stop_at_step() : finish();
}

// The run's folder changes only once all else has worked.
void TrainingLoop::start() {
  const config::Batch& batch = config_.batch;
  log::info(
      "training: {} steps in {} at ZeRO stage {}; batch {} = micro-batch {} x accumulation {} x ranks {}",
      config_.train.steps, name_of(config_.precision.parameters), config_.zero.stage, batch.global,
      batch.micro, batch.accumulation, world_.size());
  if (const std::optional<config::Diloco>& diloco = config_.diloco) {
    log::info("DiLoCo: {} of {} each, exchanging every {} steps in {} bits",
              diloco->workers == 1 ? "1 worker" : fmt::format("{} workers", diloco->workers),
              diloco->workers == world_.size() ? "1 rank"
                                               : fmt::format("{} ranks", world_.size() / diloco->workers),
              diloco->inner_steps, diloco->bits);
  }
  const checkpoint::Reader* resumed = attempt_.resumed ? &*attempt_.resumed : nullptr;
  if (resumed)
    log::info("resuming after step {}, from {}", resumed->manifest().state.step, resumed->folder().string());

  engine::Engine& engine = loaded_.engine();
  world_.together([&] { engine.prepare_training(faults_); });
  engine.warm_up();
  state_ = TrainingState::from_saved(restore_optimizer(world_, job_, resumed, engine, device_),
                                     std::max(job_.task().vocabulary_size(), job_.task().batching().length));
  const std::int64_t worker = device_.groups().mesh().across_workers().index_of(world_.rank());
  engine.set_state(state_.workers.empty() ? state_.last : state_.workers[worker]);
  engine.gather_weights();
  if (may_save(config_) || resumed) {
    saver_.emplace(world_, job_, attempt_, CheckpointPart(world_, job_, engine, device_, takes_snapshots_),
                   faults_);
    consensus_.emplace(world_, config_.train.time_limit_s, *saver_, result_delay(config_, device_));
  }

  const std::int64_t step = state_.step();
  faults_.reach(engine::Point::kLoaded, step);
  bool is_evaluated = false;
  world_.on_leader([&] {
    is_evaluated = prepare_folder(attempt_, job_);
    choice_.emplace(job_, *attempt_.folder);
  });
  if (world_.broadcast(is_evaluated)) evaluated_step_ = step;
  is_out_of_patience_ = world_.broadcast(choice_ && choice_->is_out_of_patience());
  attempt_.weights.reset();
  recorder_.emplace(world_, job_, loaded_.batcher(), device_, attempt_.folder.get(),
                    monitor::StepRecord{.step = step, .samples = state_.samples, .tokens = state_.tokens});
  stop_if_asked();
  if (is_at_interval(config_.train.eval_every, step) && step < config_.train.steps && evaluated_step_ != step)
    evaluate(/*is_final=*/false);
  recorder_->restart_step_clock();
}

void TrainingLoop::issue(std::int64_t step) {
  world_.note_step(step);
  const tasks::StepPlan plan = loaded_.batcher().training_step(step);
  if (plan.labels == 0) log::warn("step {} has no labelled token, so its loss is 0", step);
  state_.samples += std::ssize(plan.samples);
  state_.tokens += plan.tokens;
  monitor::StepRecord record{.step = step, .samples = state_.samples, .tokens = state_.tokens};
  if (config_.debug.log_samples) record.sample_numbers = plan.samples;
  // The time limit is ignored until a checkpoint can be written, or every attempt would restart at step 1.
  if (consensus_) consensus_->enforce_time_limit(!is_replacing_ || has_trained());
  in_flight_.emplace_back(
      loaded_.engine().step(plan, consensus_ ? consensus_->own_flags() : fp16::ControlFlags{}),
      std::move(record));
}

void TrainingLoop::read_results(std::size_t steps_left_in_flight) {
  while (in_flight_.size() > steps_left_in_flight) {
    auto [issued, record] = std::move(in_flight_.front());
    in_flight_.pop_front();
    const std::vector<kernels::StepState> of_workers = issued.wait();
    state_.advance(issued.result.state(), of_workers);
    for (std::int64_t worker = 0; worker < std::ssize(of_workers); ++worker) {
      if (of_workers[worker].skipped && !state_.last.skipped) record.skipping_workers.push_back(worker);
    }
    recorder_->record_step(issued, record);
    fail_on(checks_.check_step());
    if (!saver_) continue;
    saver_->mark_good_before(state_.good_before());
    consensus_->receive(issued.result.control_flags(), record.step_ms / 1000);
  }
}

// A run that is replacing another saves nothing until it has trained.
void TrainingLoop::save() {
  consensus_->note_save();
  if (is_replacing_ && (!has_trained() || !checks_.weights_work())) return;
  const auto began = std::chrono::steady_clock::now();
  require_equal_replicas();
  saver_->begin(state_to_save());
  const double stall_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  saver_->note_stall(stall_s);
  recorder_->note_save_stall(stall_s);
  if (!is_replacing_) return;
  saver_->finish();
  end_replacing();
}

// Only the leader gets the score. Only the final evaluation writes predictions, and fails the run if it
// overflows. Where patience ends a run, the final one repeats the last for the sake of those.
std::optional<tasks::Evaluation> TrainingLoop::evaluate(bool is_final) {
  std::optional<tasks::Evaluation> score;
  if (job_.task().sample_count(tasks::Split::kEval) == 0) return score;
  std::optional<fs::path> predictions;
  if (is_final) world_.on_leader([&] { predictions = attempt_.folder->stage_predictions(); });
  try {
    score = loaded_.evaluate(predictions, [&] {
      faults_.reach(engine::Point::kEvaluation, state_.step());
      stop_if_asked();
    });
  } catch (const comm::AgreedError& error) {
    if (error.status() != ExitStatus::kDiverged) throw;
    if (is_final) {
      write_summary({.status = Status::kDiverged, .diagnosis = error.what()});
      throw;
    }
    log::warn("there is no evaluation at step {}: {}", state_.step(), error.what());
  }
  if (std::exchange(evaluated_step_, state_.step()) == state_.step()) return score;
  keep_if_best(score);  // First, since a resume does not repeat an evaluation that is in the metrics.
  if (score) recorder_->record_evaluation(state_.step(), *score);
  recorder_->restart_step_clock();
  return score;
}

void TrainingLoop::keep_if_best(const std::optional<tasks::Evaluation>& score) {
  const bool is_best = world_.broadcast(choice_ && score && choice_->consider(state_.step(), *score));
  is_out_of_patience_ = world_.broadcast(choice_ && choice_->is_out_of_patience());
  if (!is_best) return;
  if (saver_) saver_->finish();  // Its thread changes the folder too.
  write_weights(&monitor::RunFolder::stage_best);
  faults_.reach(engine::Point::kBest, state_.step());
  world_.on_leader(
      [&] { attempt_.folder->commit_best(choice_->best().value(), job::fingerprint_of_evaluation(job_)); });
  faults_.reach(engine::Point::kChosen, state_.step());
}

void TrainingLoop::stop_if_asked() {
  if (consensus_) consensus_->poll();
  if (must_stop()) interrupt();
}

// The checkpoint comes first, so that a run that is killed after it has only the rest to do again.
void TrainingLoop::finish() {
  if (state_.step() < config_.train.steps) {
    log::info(
        "stopping early, after step {} of {}: train.patience is {}, and that many evaluations found no "
        "better model",
        state_.step(), config_.train.steps, config_.train.patience);
  }
  fail_on(checks_.check_untrained());
  fail_on(checks_.check_last_weights());
  require_equal_replicas();
  // A resumed run saves now, or its older checkpoint would be mistaken for the final one.
  if (saver_ && (config_.checkpoints.enabled || attempt_.resumed)) {
    try {
      saver_->begin(state_to_save());
      saver_->finish_and_rotate(state_.step() + 1);
    } catch (const comm::AgreedError&) {
      write_model();  // A disk with no room for the checkpoint may still have enough for this.
      log::warn("the final weights are in {} all the same",
                monitor::RunFolder::model_in(config_.train.output_dir).string());
      throw;
    }
  }
  write_model();
  const std::int64_t spent_patience = state_.step() < config_.train.steps ? config_.train.patience : 0;
  write_summary(
      {.status = Status::kComplete, .spent_patience = spent_patience, .eval = evaluate(/*is_final=*/true)});
  log::info("done: results are in {}", config_.train.output_dir.string());
}

void TrainingLoop::stop_at_step() {
  if (!save_to_stop(Status::kStopped)) {
    throw comm::AgreedError(ExitStatus::kDiverged,
                            fmt::format("train.stop_after_step is {}, and by then this run had no sound "
                                        "update. The run in {} was not replaced",
                                        state_.step(), config_.train.output_dir.string()));
  }
  log::info(
      "stopped after step {}, as train.stop_after_step asks. To go on, run the same command without it{}",
      state_.step(), config_.train.overwrite ? " and without train.resume=overwrite" : "");
}

void TrainingLoop::interrupt() {
  const bool has_saved = save_to_stop(Status::kInterrupted);
  throw_if_interrupted(world_, consensus_->own_reason(), config_.train.output_dir,
                       has_saved ? std::optional(state_.step()) : std::nullopt);
}

void TrainingLoop::fail_on(const std::optional<Divergence>& divergence) {
  if (!divergence) return;
  const bool is_untrained = divergence->kind == Divergence::Kind::kUntrained;
  std::string last_good;
  try {
    if (saver_) saver_->finish();
    world_.on_leader([&] {
      const bool is_bad = divergence->kind == Divergence::Kind::kBadWeights;
      if (!is_untrained) last_good = sort_out_checkpoints(*attempt_.folder, state_.good_before(), is_bad);
    });
  } catch (const comm::AgreedError& lesser) {
    log::warn("{}", lesser.what());
  }
  const std::string diagnosis = divergence->diagnosis + world_.broadcast(last_good);
  write_summary({.status = Status::kDiverged, .diagnosis = diagnosis});
  if (is_untrained) throw UntrainedError(diagnosis);
  throw comm::AgreedError(ExitStatus::kDiverged, diagnosis);
}

// Returns whether it saved. No later step will show that the weights are good, so a forward pass does.
bool TrainingLoop::save_to_stop(Status status) {
  save();
  if (is_replacing_) {
    world_.on_leader([&] { attempt_.folder->remove_temporaries(); });
    return false;
  }
  saver_->finish_and_rotate(checks_.weights_work() ? state_.step() + 1 : state_.good_before());
  write_summary({.status = status});
  return true;
}

void TrainingLoop::write_weights(fs::path (monitor::RunFolder::*stage)()) {
  std::optional<fs::path> staged;
  world_.on_leader([&] { staged = std::invoke(stage, *attempt_.folder); });
  loaded_.engine().gather_weights();
  job::save_model(world_, job_, loaded_.engine().units(), staged);
}

void TrainingLoop::write_model() {
  write_weights(&monitor::RunFolder::stage_model);
  faults_.reach(engine::Point::kModel, state_.step());
  world_.on_leader([&] { attempt_.folder->commit_model(); });
  end_replacing();
}

// It also brings back the weights that all ranks agree on, which are those that a save then writes.
void TrainingLoop::require_equal_replicas() {
  loaded_.engine().gather_weights();
  try {
    check_replicas(world_, config_, loaded_.engine(), device_, state_.step());
  } catch (const comm::AgreedError&) {
    if (saver_) saver_->finish();  // The save under way is of an earlier step, and worth keeping.
    throw;
  }
}

void TrainingLoop::write_summary(monitor::Summary summary) {
  faults_.reach(engine::Point::kSummary, state_.step());
  if (world_.leads() && !is_replacing_) summary.best = attempt_.folder->best();
  recorder_->write_summary(summary, state_.last);
  if (summary.best) announce_best(config_.train.output_dir, *summary.best);
}

void TrainingLoop::end_replacing() {
  is_replacing_ = false;
  recorder_->open_monitors();
}

checkpoint::RunState TrainingLoop::state_to_save() {
  checkpoint::RunState saved = state_.to_saved();
  saved.frozen_variance = loaded_.engine().update_strategy().has_frozen_variance();
  return saved;
}

// Whether an update has changed the weights, or none need have: with a learning rate of 0, or at
// stop_after_step.
bool TrainingLoop::has_trained() const {
  const bool is_as_asked = config_.schedule.max_lr == 0 || state_.step() == config_.train.stop_after_step;
  return state_.highest_lr > 0 || (state_.last.applied > 0 && is_as_asked);
}

}  // namespace dstrain::train
