#include "train/earlier_run.h"

#include <fmt/ranges.h>

#include "base/log.h"
#include "base/text.h"
#include "job/identity.h"

namespace dstrain::train {
namespace {

using monitor::RunFolder;
using Status = monitor::Summary::Status;

/// Says what is wrong with the model's files, if anything. Reads only the headers.
std::optional<std::string> find_damage(const fs::path& model, bool is_adapter) {
  const bool has_shards = fs::exists(model / checkpoint::kShardIndexFile);
  const auto needed = is_adapter ? std::vector{checkpoint::kAdapterWeightsFile,
                                               checkpoint::kAdapterConfigFile, checkpoint::kMergedConfigFile}
                                 : std::vector<std::string_view>{checkpoint::kWeightsFile, "config.json"};
  for (const std::string_view name : needed) {
    if (!(name == checkpoint::kWeightsFile && has_shards) && !fs::exists(model / name))
      return fmt::format("{} is missing", (model / name).string());
  }
  try {
    const checkpoint::PretrainedWeights opened(model, {}, "");
    return std::nullopt;
  } catch (const InputError& error) {
    return fmt::format("this run's model cannot be read: {}", error.what());
  }
}

/// The keys that name the weights which a run starts from.
const char* starting_keys(const config::Config& config) {
  if (!config.train.init_from) return "model.pretrained";
  return config.model.lora.is_on() ? "model.pretrained or train.init_from" : "train.init_from";
}

/// Throws if the run was saved and its checkpoints are gone. They may not have been copied with the rest of
/// the folder.
void refuse_lost_checkpoints(const RunFolder& folder) {
  const std::optional<monitor::SummaryHead> summary = folder.summary();
  const std::int64_t step = summary && summary->status != Status::kDiverged ? summary->steps : 0;
  // A folder with a model is refused by the caller, which says how to score it.
  if (step == 0 && (!folder.record().is_saved || folder.has_model())) return;
  throw InputError(
      "this run was saved{}, but its checkpoints are gone from {}. Put them back, or start again with --set "
      "train.resume=overwrite",
      step > 0 ? fmt::format(" after step {}", step) : "", folder.checkpoints().folder().string());
}

}  // namespace

EarlierRun::Work EarlierRun::work_left() const {
  if (config_.train.overwrite) return is_own_overwrite() ? Work::kResuming : Work::kStartingOver;
  const std::optional<monitor::SummaryHead> summary = folder_.summary();
  return summary && summary->status == Status::kComplete ? work_after(*summary) : Work::kResuming;
}

// Whether the run in the folder is what this very command began when it overwrote the one before.
bool EarlierRun::is_own_overwrite() const {
  const monitor::RunRecord record = folder_.record();
  return record.is_overwriting && record.identity.settings == identity_.settings &&
         record.identity.length == identity_.length && record.identity.data == identity_.data &&
         record.identity.weights == identity_.weights && !folder_.checkpoints().steps().empty();
}

// Goes by the summary, so that it works for a run that has no checkpoint.
EarlierRun::Work EarlierRun::work_after(const monitor::SummaryHead& finished) const {
  const fs::path config = recorded_config();
  job_.continue_run(config);
  compare(config, finished.steps, finished.data_fingerprint);
  const std::vector<std::int64_t> saved = folder_.checkpoints().steps();
  const fs::path model = (folder_.path() / RunFolder::weights_of(config_)).parent_path();
  const std::int64_t patience = config_.train.patience;
  const bool is_out_of_patience = patience > 0 && patience <= finished.spent_patience;
  if (config_.train.steps != finished.steps && !is_out_of_patience) {
    if (!saved.empty()) return Work::kResuming;
    throw InputError(
        "{} holds this run, finished at step {}, but no checkpoint to lengthen it from. Start a new run "
        "from its weights, with model.pretrained {} and another train.output_dir, or train it again with "
        "--set train.resume=overwrite",
        folder_.path().string(), finished.steps, model.string());
  }
  if (const std::optional<std::string> fault = find_damage(model, config_.model.lora.is_on())) {
    if (saved.empty() || saved.front() != finished.steps) {
      throw InputError(
          "{}, and no checkpoint has the final weights. Put the model back, or train it again with --set "
          "train.resume=overwrite",
          *fault);
    }
    log::warn("{}, so the model is written again from the last checkpoint", *fault);
    return Work::kResuming;
  }
  const std::string wanted = job::fingerprint_of_evaluation(job_);
  if (wanted.empty() || wanted == folder_.record().evaluation) return Work::kNothing;
  if (folder_.has_foreign_weights()) {
    throw InputError(
        "the weights in {} are not those that this run wrote, so their score would not be the run's. Score "
        "them with `dstrain eval`",
        model.string());
  }
  return Work::kScoring;
}

fs::path EarlierRun::recorded_config() const {
  if (const std::optional<fs::path> config = folder_.recorded_config()) return *config;
  throw InputError(
      "{} is missing or was edited, so there is no telling which run the results beside it are from. {}",
      RunFolder::config_in(folder_.path()).string(), RunFolder::kWaysOut);
}

// Throws if the job differs from `config`. `data` is the fingerprint of what the earlier attempt trained on,
// if there is training to keep.
void EarlierRun::compare(const fs::path& config, std::int64_t steps_done,
                         const std::optional<std::string>& data) const {
  const monitor::RunIdentity earlier = folder_.record().identity;
  const std::optional<std::string> change = data ? job_.change_of_samples(*data) : std::nullopt;
  const bool knows_weights = !earlier.weights.empty() && !identity_.weights.empty();
  const config::SameContent same{.data = data ? !change : earlier.data == identity_.data,
                                 .weights = knows_weights && earlier.weights == identity_.weights};
  std::vector<std::string> differences = job_.settings().differences_from(config, steps_done, same);
  if (differences.empty() && data && knows_weights && !same.weights) {
    differences.push_back(
        fmt::format("the weights of {} have changed: their fingerprint was {} and is now {}",
                    starting_keys(config_), earlier.weights, identity_.weights));
  }
  if (differences.empty() && change) differences.push_back(*change);
  if (differences.empty() && config_.train.steps < steps_done) {
    differences.push_back(
        fmt::format("it has done {} steps, and train.max_steps is {}", steps_done, config_.train.steps));
  }
  if (!differences.empty()) refuse_as_another_run(differences);
}

void EarlierRun::check_resume(const checkpoint::Reader& saved) const {
  const checkpoint::Manifest& manifest = saved.manifest();
  compare(saved.folder() / checkpoint::kRunConfigFile, manifest.state.step,
          monitor::fingerprint_text(manifest.data_fingerprint));
  if (config_.model.lora.is_on()) job_.refuse_other_base(lora::AdapterFolder(saved.folder()));
  // The config does not say everything: the tokenizer and model.pretrained decide sizes too.
  for (const checkpoint::TensorEntry& tensor : job_.saved_tensors()) {
    const checkpoint::SavedTensor* found = saved.find(tensor.name);
    if (found != nullptr && found->shape == tensor.shape) continue;
    refuse_as_another_run({fmt::format("tensor '{}' was {} and is now {}", tensor.name,
                                       found != nullptr ? checkpoint::format_shape(found->shape) : "absent",
                                       checkpoint::format_shape(tensor.shape))});
  }
}

void EarlierRun::refuse_as_another_run(const std::vector<std::string>& differences) const {
  std::string message = fmt::format("{} holds another run:\n  {}\n{}", folder_.path().string(),
                                    fmt::join(differences, "\n  "), RunFolder::kWaysOut);
  if (const std::vector<std::int64_t> steps = folder_.checkpoints().steps(); !steps.empty()) {
    message += fmt::format(". To go on from its weights in a new run, add --set train.init_from={}{}",
                           shell_quote(folder_.checkpoints().path_of(steps.front()).string()),
                           job_.settings().is_given("train.output_dir") ? " with that other folder" : "");
  }
  throw InputError("{}", message);
}

void EarlierRun::check_restart(const fs::path& config) const {
  // Its best model is kept, and so must be of the same data.
  compare(config, 0, folder_.has_best_model() ? std::optional(folder_.record().identity.data) : std::nullopt);
  refuse_lost_checkpoints(folder_);
  if (folder_.has_model()) {
    throw InputError(
        "{} is trained, but its run was cut off before its evaluation ended, and has no checkpoint. Score it "
        "with `dstrain eval` and the same options, or train it again with --set train.resume=overwrite",
        RunFolder::model_in(folder_.path()).string());
  }
  log::warn("{} has no checkpoint to resume from, so its run starts again at step 1",
            folder_.path().string());
}

}  // namespace dstrain::train
