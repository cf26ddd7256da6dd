#include "train/attempt.h"

#include "base/log.h"
#include "job/valid_checkpoint.h"
#include "train/best_choice.h"
#include "train/earlier_run.h"

namespace dstrain::train {
namespace {

using monitor::RunFolder;
using Work = EarlierRun::Work;

/// Works out an `Attempt` on all ranks, from what the leader finds in the folder.
class AttemptOpener {
 public:
  AttemptOpener(const comm::World& world, const job::Run& run)
      : world_(world), job_(*run.job), config_(job_.config()), attempt_{.identity = run.identity} {}

  std::optional<Attempt> open() && {
    Work work = Work::kNothing;
    bool needs_all_ranks = false;  // Whether all ranks will read or write in the folder.
    world_.on_leader([&] {
      attempt_.folder = std::make_unique<RunFolder>(config_);
      work = earlier_run().work_left();
      if (work != Work::kNothing) attempt_.folder->lock().leave_mark();
      needs_all_ranks =
          may_save(config_) || !attempt_.folder->checkpoints().steps().empty() || work == Work::kScoring;
      attempt_.name = attempt_.folder->lock().name();
    });
    work = world_.broadcast(work);
    attempt_.name = world_.broadcast(attempt_.name);
    if (work == Work::kNothing) {
      if (world_.leads()) say_that_it_is_complete();
      return std::nullopt;
    }
    if (world_.broadcast(needs_all_ranks)) find_remote_ranks();
    if (work == Work::kScoring) {
      prepare_scoring();
    } else if (work == Work::kStartingOver || !continue_earlier_attempt()) {
      attempt_.replaces = world_.broadcast(world_.leads() && attempt_.folder->has_work_to_lose());
    } else if (has_stopped_already()) {
      return std::nullopt;
    }
    return std::move(attempt_);
  }

 private:
  /// For the leader.
  [[nodiscard]] EarlierRun earlier_run() const { return {*attempt_.folder, job_, attempt_.identity}; }

  void say_that_it_is_complete() const {
    const monitor::SummaryHead summary = attempt_.folder->summary().value();
    if (summary.spent_patience > 0) {
      log::info("train.patience ended this run after step {}. To train on, raise it above {}, or set it to 0",
                summary.steps, summary.spent_patience);
    }
    if (const std::optional<monitor::Best> best = attempt_.folder->best();
        best && attempt_.folder->has_best_model())
      announce_best(config_.train.output_dir, *best);
    log::info(
        "this run is complete: its results are in {}. To run it again, add --set train.resume=overwrite",
        config_.train.output_dir.string());
  }

  /// Lists the ranks that do not see the mark that the leader has left in the folder.
  void find_remote_ranks() {
    const std::vector<bool> sees = world_.all_gather(
        world_.leads() || monitor::FolderLock::sees_mark(config_.train.output_dir, attempt_.name));
    for (int rank = 0; rank < world_.size(); ++rank) {
      if (!sees[rank]) attempt_.remote_ranks.push_back(rank);
    }
    if (attempt_.remote_ranks.empty()) return;
    log::info("{} of the {} ranks do not see {}, so their parts of each checkpoint travel through rank 0",
              attempt_.remote_ranks.size(), world_.size(), config_.train.output_dir.string());
  }

  /// Gives the job the settings that the leader's `config` fixed for the whole run.
  void continue_run(const fs::path& config) {
    const LocalCopy copy(world_, attempt_.remote_ranks, config.parent_path(), {monitor::kConfigFile});
    world_.together([&] { job_.continue_run(RunFolder::config_in(copy.folder())); });
  }

  void prepare_scoring() {
    fs::path config;
    std::vector<std::string> names;
    const fs::path model = RunFolder::model_in(config_.train.output_dir);
    world_.on_leader([&] {
      config = earlier_run().recorded_config();
      for (const fs::directory_entry& file : fs::directory_iterator(model)) {
        if (file.path().extension() == ".safetensors" ||
            file.path().filename() == checkpoint::kShardIndexFile ||
            file.path().filename() == checkpoint::kAdapterConfigFile)
          names.push_back(file.path().filename());
      }
    });
    continue_run(config);
    inherit_save_settings();
    attempt_.only_scores = true;
    attempt_.weights = std::make_unique<LocalCopy>(world_, attempt_.remote_ranks, model, names);
  }

  /// Resumes or restarts the folder's run. Returns false if this is an overwriting job, and its own
  /// checkpoints are of no use.
  bool continue_earlier_attempt() {
    try {
      find_checkpoint();
      attempt_.resumed ? continue_checkpoint(*attempt_.resumed) : restart_unsaved_run();
      inherit_save_settings();
      return true;
    } catch (const comm::AgreedError& error) {
      if (!config_.train.overwrite || error.status() != ExitStatus::kBadInput) throw;
      attempt_.resumed.reset();
      attempt_.damaged.clear();
      return false;
    }
  }

  void find_checkpoint() {
    job::CheckpointSearch search;
    if (attempt_.remote_ranks.empty()) {
      search = job::find_newest_valid(world_, config_.train.output_dir);
    } else {
      world_.on_leader(
          [&] { search = job::find_newest_valid(comm::World::alone(), config_.train.output_dir); });
    }
    attempt_.damaged = std::move(search.damaged);
    attempt_.resumed = std::move(search.valid);
    if (attempt_.remote_ranks.empty() || !world_.broadcast(attempt_.resumed.has_value())) return;
    std::vector<std::string> names = {std::string(checkpoint::kManifestFile)};
    if (attempt_.resumed) {
      for (const auto& [name, sum] : attempt_.resumed->manifest().files) names.push_back(name);
    }
    attempt_.weights = std::make_unique<LocalCopy>(world_, attempt_.remote_ranks,
                                                   attempt_.resumed ? attempt_.resumed->folder() : "", names);
    world_.together([&] { attempt_.resumed.emplace(attempt_.weights->folder()); });
  }

  /// Checks the job against the checkpoint's own copy of the config, since people edit the folder's and run
  /// it.
  void continue_checkpoint(const checkpoint::Reader& checkpoint) {
    const fs::path config = checkpoint.folder() / checkpoint::kRunConfigFile;
    world_.together([&] { job_.continue_run(config); });
    world_.on_leader([&] { earlier_run().check_resume(checkpoint); });
  }

  /// An earlier attempt that saved nothing is started again, unless it was another run or left a model.
  void restart_unsaved_run() {
    fs::path config;
    world_.on_leader([&] {
      if (attempt_.folder->has_results()) config = earlier_run().recorded_config();
    });
    if (!world_.broadcast(!config.empty())) return;
    if (world_.broadcast(may_save(config_))) continue_run(config);
    world_.on_leader([&] { earlier_run().check_restart(config); });
  }

  /// Reuses the last attempt's checkpoint settings. They are in the folder's config, which may be newer than
  /// the checkpoint's.
  void inherit_save_settings() {
    std::string keys;
    world_.on_leader([&] {
      const std::optional<fs::path> config = attempt_.folder->recorded_config();
      if (config && (attempt_.resumed || attempt_.folder->has_results()))
        keys = config::saving_keys_of(*config);
    });
    keys = world_.broadcast(keys);
    if (keys.empty()) return;
    world_.together([&] {
      for (const std::string& line : job_.settings().keep_saving(keys)) log::info("{}", line);
    });
  }

  [[nodiscard]] bool has_stopped_already() const {
    const config::Train& train = config_.train;
    if (!attempt_.resumed || train.stop_after_step == 0 || train.stop_after_step >= train.steps ||
        attempt_.resumed->manifest().state.step < train.stop_after_step)
      return false;
    log::info(
        "this run is saved in {}, and train.stop_after_step is {}. To go on, raise that or leave it out",
        attempt_.resumed->folder().string(), train.stop_after_step);
    return true;
  }

  const comm::World& world_;
  job::Job& job_;
  const config::Config& config_;
  Attempt attempt_;
};

/// Throws if a checkpoint has appeared since this attempt chose its own. On a disk without locks, that is the
/// sign of a live job.
void refuse_newer_checkpoint(const Attempt& attempt, const checkpoint::CheckpointDir& checkpoints) {
  const std::int64_t chosen = attempt.resumed ? attempt.resumed->manifest().state.step : -1;
  const std::vector<std::int64_t> steps = checkpoints.steps();
  if (steps.empty() || steps.front() <= (attempt.damaged.empty() ? chosen : attempt.damaged.front())) return;
  throw InputError("another job has just written {}. Wait for it, or choose another train.output_dir",
                   checkpoints.path_of(steps.front()).string());
}

}  // namespace

std::optional<Attempt> open_attempt(const comm::World& world, const job::Run& run) {
  return AttemptOpener(world, run).open();
}

// After a crash between any two of these calls, the folder still holds the earlier run, or what is left of
// it.
bool prepare_folder(const Attempt& attempt, const job::Job& job) {
  RunFolder& folder = *attempt.folder;
  folder.lock().refuse_if_taken_over();
  if (!attempt.replaces) refuse_newer_checkpoint(attempt, folder.checkpoints());
  if (may_save(job.config())) fs::create_directories(folder.checkpoints().folder());
  for (const std::int64_t step : attempt.damaged) folder.checkpoints().set_aside(step, "damaged");
  bool is_evaluated = false;
  if (attempt.resumed) {
    is_evaluated = folder.resume(job.settings(), attempt.identity, attempt.resumed->manifest().state.step);
  } else {
    folder.begin(job.settings(), attempt.identity, attempt.replaces);
  }
  folder.learn_model_files([&](const fs::path& scratch) { job.describe_model_in(scratch); });
  if (attempt.replaces) {
    log::info("the run in {} stays until this one has trained and saves. Until then the metrics go to {}",
              folder.path().string(), folder.metrics_file().string());
  }
  return is_evaluated;
}

}  // namespace dstrain::train
