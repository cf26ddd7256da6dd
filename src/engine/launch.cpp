#include "engine/launch.h"

#include <fmt/ranges.h>

#include "base/log.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/shelf.h"
#include "engine/intact.h"
#include "zero/staging.h"

namespace dstrain::engine {
namespace {

using monitor::RunFolder;

[[noreturn]] void refuse_as_another_run(const Job& job, const std::vector<std::string>& differences) {
  throw InputError("{} holds another run:\n  {}\n{}", job.config().train.output_dir.string(),
                   fmt::join(differences, "\n  "), RunFolder::kWaysOut);
}

/// `data` is the fingerprint of what the earlier launch trained on, if that is known.
void compare_with_earlier(const Job& job, const fs::path& config, std::int64_t steps_done,
                          const std::optional<std::string>& data) {
  const std::optional<std::string> change = data ? job.change_of_samples(*data) : std::nullopt;
  std::vector<std::string> differences = job.settings().differences_from(config, steps_done, data && !change);
  if (differences.empty() && change) differences.push_back(*change);
  if (differences.empty() && job.config().train.steps < steps_done)
    differences.push_back(
        fmt::format("it has done {} steps, and train.max_steps is {}", steps_done, job.config().train.steps));
  if (!differences.empty()) refuse_as_another_run(job, differences);
}

/// The config does not say everything: the tokenizer and model.pretrained decide sizes too.
void compare_tensors(const Job& job, const checkpoint::Reader& earlier) {
  for (const checkpoint::TensorSpec& tensor : job.stored_tensors()) {
    const checkpoint::SavedTensor* saved = earlier.find(tensor.name);
    if (saved != nullptr && saved->shape == tensor.shape) continue;
    refuse_as_another_run(job,
                          {fmt::format("tensor '{}' was {} and is now {}", tensor.name,
                                       saved != nullptr ? checkpoint::format_shape(saved->shape) : "absent",
                                       checkpoint::format_shape(tensor.shape))});
  }
}

/// Reads only the headers. The file stays, since it may be the user's own, in a form that dstrain cannot
/// read.
void warn_if_unreadable(const fs::path& model, bool can_restore) {
  try {
    const checkpoint::PretrainedWeights opened(model, {}, "");
  } catch (const InputError& error) {
    log::warn(
        "this run's model cannot be read: {}{}", error.what(),
        can_restore ? fmt::format(". Remove {}, and the same command writes it again", model.string()) : "");
  }
}

/// Needs no checkpoint, so it holds for runs that have none.
bool is_complete(const RunFolder& folder, Job& job) {
  const std::optional<monitor::FinishedRun> finished = folder.finished_run();
  if (!finished) return false;
  const fs::path config = folder.config_of_results().value();
  job.continue_run(config);
  compare_with_earlier(job, config, finished->steps, finished->data_fingerprint);
  const std::vector<std::int64_t> saved = checkpoint::Shelf(folder.path()).steps();
  if (job.config().train.steps == finished->steps) {
    const fs::path model = RunFolder::model_in(folder.path());
    const bool can_restore = !saved.empty() && saved.front() == finished->steps;
    if (checkpoint::has_content(model, checkpoint::Content::kWeights)) {
      warn_if_unreadable(model, can_restore);
      return true;
    }
    log::warn("{} is missing, {}", (model / checkpoint::kWeightsFile).string(),
              can_restore ? "so it is written again from the last checkpoint" : "and no checkpoint has it");
    return !can_restore;
  }
  if (!saved.empty()) return false;
  throw InputError(
      "{} holds this run, finished at step {}, but no checkpoint to lengthen it from. Start a new run from "
      "its weights, with model.pretrained {} and another train.output_dir, or train it again with --set "
      "train.resume=overwrite",
      folder.path().string(), finished->steps, RunFolder::model_in(folder.path()).string());
}

/// The checkpoint's own copy of the config is the one to go by. People edit the other, and run it.
void continue_checkpoint(const comm::World& world, Job& job, const checkpoint::Reader& checkpoint) {
  const fs::path config = checkpoint.folder() / checkpoint::kRunConfigFile;
  const checkpoint::Manifest& manifest = checkpoint.manifest();
  world.together([&] {
    job.continue_run(config);
    compare_with_earlier(job, config, manifest.state.step,
                         monitor::fingerprint_text(manifest.data_fingerprint));
    compare_tensors(job, checkpoint);
  });
}

/// Checkpoints that were not copied with the rest of the folder may yet be somewhere.
void refuse_lost_checkpoints(const RunFolder& folder) {
  const checkpoint::Shelf shelf(folder.path());
  const std::int64_t step = monitor::read_saved_step(RunFolder::summary_in(folder.path())).value_or(0);
  // A folder with a model is refused by the caller, which says how to score it.
  if (step == 0 && (!shelf.has_been_used() || fs::exists(RunFolder::model_in(folder.path())))) return;
  throw InputError(
      "this run was saved{}, but its checkpoints are gone from {}. Put them back, or start again with --set "
      "train.resume=overwrite",
      step > 0 ? fmt::format(" after step {}", step) : "", shelf.folder().string());
}

/// An earlier launch that saved nothing is started again, unless it was another run or left a model.
void restart_unsaved_run(const comm::World& world, Job& job, const RunFolder* folder) {
  std::string config;
  world.on_leader([&] { config = folder->config_of_results().value_or(""); });
  config = world.broadcast(config);
  if (config.empty()) return;
  if (zero::may_save(job.config()))
    world.together([&] { job.continue_run(config); });  // All ranks see the folder.
  world.on_leader([&] {
    compare_with_earlier(job, config, 0, std::nullopt);
    refuse_lost_checkpoints(*folder);
    if (!fs::exists(RunFolder::model_in(folder->path()))) {
      log::warn("{} has no checkpoint to resume from, so its run starts again at step 1",
                folder->path().string());
      return;
    }
    throw InputError(
        "{} is trained, but its run was cut off before its evaluation ended, and has no checkpoint. Score it "
        "with `dstrain eval` and the same options, or train it again with --set train.resume=overwrite",
        RunFolder::model_in(folder->path()).string());
  });
}

bool has_stopped_already(const config::Train& train, const checkpoint::Reader& checkpoint) {
  if (train.stop_after_step == 0 || train.stop_after_step >= train.steps ||
      checkpoint.manifest().state.step < train.stop_after_step)
    return false;
  log::info("this run is saved in {}, and train.stop_after_step is {}. To go on, raise that or leave it out",
            checkpoint.folder().string(), train.stop_after_step);
  return true;
}

/// Without locks, a checkpoint that has appeared since this launch chose its own is the sign of a live job.
void refuse_newer_checkpoint(const Launch& launch, const checkpoint::Shelf& shelf) {
  const std::int64_t chosen = launch.resumed ? launch.resumed->manifest().state.step : -1;
  const std::vector<std::int64_t> steps = shelf.steps();
  if (steps.empty() || steps.front() <= (launch.damaged.empty() ? chosen : launch.damaged.front())) return;
  throw InputError("another job has just written {}. Wait for it, or choose another train.output_dir",
                   shelf.path_of(steps.front()).string());
}

/// A folder on each host's own disk is enough for a run that has no checkpoints, and asks for none.
void check_sharing(const comm::World& world, Job& job, const Launch& launch) {
  const config::Train& train = job.config().train;
  try {
    world.together([&] { RunFolder::check_shared(train.output_dir, launch.name); });
  } catch (const comm::AgreedError& unshared) {
    bool needs_them = train.stop_after_step > 0 || train.time_limit_s > 0 ||
                      job.config().checkpoints.every_steps > 0 ||
                      job.settings().is_given("train.save_every_s");
    world.on_leader([&] { needs_them = needs_them || !checkpoint::Shelf(train.output_dir).steps().empty(); });
    if (!world.broadcast(needs_them ? "needed" : "").empty()) throw;
    log::warn("this run saves no checkpoints, and starts again if it is interrupted: {}", unshared.what());
    job.do_without_checkpoints();
  }
}

}  // namespace

std::optional<Launch> open_launch(const comm::World& world, Job& job) {
  const config::Config& config = job.config();
  Launch launch;
  world.on_leader([&] {
    launch.folder = std::make_unique<RunFolder>(config);
    if (!config.train.overwrite && is_complete(*launch.folder, job)) return;
    launch.name = launch.folder->sign_in();
  });
  launch.name = world.broadcast(launch.name);
  if (launch.name.empty()) {
    log::info(
        "this run is complete: its results are in {}. To run it again, add --set train.resume=overwrite",
        config.train.output_dir.string());
    return std::nullopt;
  }
  if (zero::may_save(config)) check_sharing(world, job, launch);
  if (config.train.overwrite) return launch;

  Search search = find_newest_intact(world, config.train.output_dir);
  if (!search.intact) {
    restart_unsaved_run(world, job, launch.folder.get());
    return launch;
  }
  continue_checkpoint(world, job, *search.intact);
  if (has_stopped_already(config.train, *search.intact)) return std::nullopt;
  launch.resumed = std::move(search.intact);
  launch.damaged = std::move(search.damaged);
  return launch;
}

// After a crash between any two of these, the folder still holds the earlier run, or what is left of it.
bool prepare_folder(const Launch& launch, const Job& job) {
  const checkpoint::Shelf shelf(launch.folder->path());
  launch.folder->refuse_if_taken_over();
  if (!job.config().train.overwrite) refuse_newer_checkpoint(launch, shelf);
  if (zero::may_save(job.config())) fs::create_directories(shelf.folder());
  if (!launch.resumed) {
    shelf.forget_use();
    for (const std::int64_t step : shelf.steps()) shelf.withdraw(step);
  }
  for (const std::int64_t step : launch.damaged) shelf.set_aside(step, "damaged");
  shelf.remove_drafts();
  if (launch.resumed) return launch.folder->resume(job.settings(), launch.resumed->manifest().state.step);
  launch.folder->begin(job.settings());
  return false;
}

}  // namespace dstrain::engine
