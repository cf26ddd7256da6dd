#include "train/train.h"

#include "base/log.h"
#include "base/signals.h"
#include "comm/device/guard.h"
#include "job/identity.h"
#include "job/workload.h"
#include "plan/admission.h"
#include "train/training_loop.h"

namespace dstrain::train {
namespace {

/// Chooses an automatic micro-batch, and refuses a job that cannot fit.
plan::Planner check_fit(const comm::World& world, job::Job& job, const comm::Device& device) {
  const at::Device place = device.torch_device();
  plan::Planner planner(job::workload_of(job, place.is_cuda() ? comm::find_gpu(place.index()) : std::nullopt),
                        plan::measure_capacity(world, job.config(), device));
  if (job.settings().leaves_micro_batch_open())
    job.set_micro_batch(plan::agree_on_micro_batch(world, planner, job.config()));
  plan::admit(world, planner, job.config());
  return planner;
}

/// Throws the error being handled again, with advice if it is that memory ran out.
[[noreturn]] void rethrow_with_advice(const plan::Workload& workload, const config::Config& config,
                                      bool is_agreed) {
  const Error error = comm::current_error();
  const std::optional<comm::Memory> memory = comm::exhausted_memory(error);
  if (!memory) throw;
  const std::string message =
      fmt::format("{}\n{}", error.what(), plan::advise_after_exhaustion(workload, config, *memory));
  if (is_agreed) throw comm::AgreedError(ExitStatus::kFailed, message);
  throw Error(ExitStatus::kFailed, message);
}

void train_on_device(const comm::World& world, job::Job& job, comm::Device& device, Attempt& attempt,
                     engine::FaultInjector& faults) {
  const plan::Planner planner = check_fit(world, job, device);
  plan::suggest_stage(world, planner, job.settings(), device);
  const bool takes_snapshots = plan::agree_on_snapshots(world, planner, job.config());
  std::optional<TrainingLoop> loop;  // Outside the guard, which needs its buffers to stay allocated.
  comm::guard(world, device, [&] {
    try {
      loop.emplace(world, job, device, attempt, faults, takes_snapshots).run();
    } catch (const comm::AgreedError&) {
      rethrow_with_advice(planner.workload(), job.config(), /*is_agreed=*/true);
    } catch (...) {
      rethrow_with_advice(planner.workload(), job.config(), /*is_agreed=*/false);
    }
  });
}

/// Scores a finished run's model on the job's evaluation data, in place of the score that the run has.
void rescore(const comm::World& world, job::Job& job, comm::Device& device, const Attempt& attempt) {
  const config::Config& config = job.config();
  log::info(
      "this run is complete, and its model is scored again because it has no score on this evaluation data");
  job::LoadedJob loaded(world, job, device, attempt.weights->folder());
  comm::guard(world, device, [&] {
    std::optional<fs::path> predictions;
    world.on_leader([&] {
      attempt.folder->reopen();
      predictions = attempt.folder->stage_predictions();
    });
    const std::optional<tasks::Evaluation> score = loaded.evaluate(predictions);
    world.on_leader([&] {
      DS_ASSERT(score);
      attempt.folder->replace_evaluation(job.settings(), *score, job::fingerprint_of_evaluation(job));
      monitor::Monitors(config, attempt.folder->metrics_file()).close();
      log::info("evaluation at step {}: {}", attempt.folder->summary().value().steps,
                monitor::describe(*score));
      if (attempt.folder->best())
        log::info("the best model stays as it was chosen, on the earlier evaluation data");
    });
  });
  log::info("done: results are in {}", config.train.output_dir.string());
}

}  // namespace

void train(const comm::World& world, const job::Run& run) {
  job::Job& job = *run.job;
  const config::Config& config = job.config();
  engine::FaultInjector faults(config.debug, world.rank());
  faults.reach(engine::Point::kStart, 0);
  std::optional<Attempt> attempt = open_attempt(world, run);
  if (!attempt) return;
  if (attempt->only_scores) {
    release_stop_signals();  // There is nothing to save.
  } else if (attempt->resumed || attempt->replaces) {
    throw_if_interrupted(
        world, stop_signal(), config.train.output_dir,
        attempt->resumed ? std::optional(attempt->resumed->manifest().state.step) : std::nullopt);
  }
  comm::with_device(world, config, [&](comm::Device& device) {
    attempt->only_scores ? rescore(world, job, device, *attempt)
                         : train_on_device(world, job, device, *attempt, faults);
  });
}

}  // namespace dstrain::train
