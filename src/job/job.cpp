// How a Job continues an earlier run, and describes the model that it saves.

#include "job/job.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_file.h"
#include "base/log.h"
#include "checkpoint/checkpoint_dir.h"
#include "job/catalog.h"
#include "job/saved_options.h"
#include "monitor/records.h"
#include "tokenizer/file_names.h"

namespace dstrain::job {
namespace {

/// The generation_config.json that was `given`, changed only if Transformers would not stop where the task
/// has taught the model to. A base model's names the end of a text, and not the end of a turn.
std::optional<std::string> generation_config_for(const tasks::Task& task,
                                                 const std::optional<std::string>& given) {
  const std::optional<std::int32_t> stop = task.stop_token();
  if (!stop) return given;
  nlohmann::json settings = parse_json(given.value_or("{}"));
  if (!settings.is_object()) return given;
  nlohmann::json& ends = settings["eos_token_id"];
  if (!ends.is_array()) ends = ends.is_null() ? nlohmann::json::array() : nlohmann::json::array({ends});
  if (std::ranges::any_of(ends, [&](const nlohmann::json& end) { return end == *stop; })) return given;
  const std::optional<std::int32_t> end_of_text = task.tokenizer()->id_of(tokenizer::Role::kEos);
  if (ends.empty() && end_of_text && end_of_text != stop) ends.push_back(*end_of_text);
  ends.push_back(*stop);
  return settings.dump(2) + "\n";
}

}  // namespace

using monitor::fingerprint_text;

bool may_continue_a_run(const config::Train& train) {
  std::error_code absent;
  return !train.overwrite && fs::exists(train.output_dir / checkpoint::kRunConfigFile, absent);
}

void Job::refuse_new_run(const std::string& reason) {
  if (!folder_has_run_) throw InputError("{}", reason);
  if (unfit_to_start_.empty()) unfit_to_start_ = reason;
}

void Job::refuse_unless_fit_to_start() const {
  if (!unfit_to_start_.empty()) throw InputError("{}", unfit_to_start_);
}

std::optional<std::string> Job::change_of_samples(const std::string& fingerprint) const {
  const std::string now = fingerprint_text(task_->fingerprint(tasks::Split::kTrain));
  if (now == fingerprint || had_samples_in_first_release(fingerprint)) return std::nullopt;
  return fmt::format(
      "the content of data.train or of the tokenizer has changed, or an earlier release read it otherwise: "
      "its "
      "fingerprint was {} and is now {}",
      fingerprint, now);
}

// That release's fingerprint vouches for the files, and for the tokenizer as it saved it. The samples are the
// same if that tokenizer still makes of the files what the job's own does.
bool Job::had_samples_in_first_release(const std::string& fingerprint) const {
  config::Config earlier = config();
  earlier.train.overwrite = earlier.data.require_cache = false;
  fs::path saved = find_own_checkpoint(earlier.train);
  if (saved.empty()) saved = earlier.train.output_dir / "model";
  try {
    if (std::ranges::count(task_->first_release_fingerprints(saved), fingerprint, fingerprint_text) == 0)
      return false;
    const log::Quiet quiet;
    const auto task = task_of(earlier.model).open(earlier, task_request(saved, /*with_training_data=*/true));
    return task->fingerprint(tasks::Split::kTrain) == task_->fingerprint(tasks::Split::kTrain);
  } catch (const InputError&) {
    return false;
  }
}

void Job::continue_run(const fs::path& earlier_config) {
  const std::vector<std::string> said = settings_.notes();
  const config::Model before = config().model;
  settings_.add({.earlier_config = earlier_config});
  for (const std::string& note : settings_.notes()) {
    if (std::ranges::count(said, note) == 0) log::info("{}", note);
  }
  if (config().model == before) return;
  const log::Quiet quiet;
  build_model();
}

void Job::describe_model_in(const fs::path& folder) const {
  models::HubConfig::Draft draft = model_.hub_config;
  save_options(*this, draft);
  if (config().model.lora.is_on()) {
    describe_adapter_in(folder, draft);
  } else {
    write_file_atomically(folder / "config.json", draft.text(inputs_.pretrained));
  }
  if (task_->tokenizer() != nullptr) task_->tokenizer()->save(folder, config().model.max_positions);
  for (const auto& [name, content] : task_->model_files()) write_file_atomically(folder / name, content);
  if (const std::optional<std::string> generation = generation_config_for(*task_, generation_config_))
    write_file_atomically(folder / kGenerationConfigFile, *generation);
}

std::map<std::string, std::string> Job::merged_model_files() const {
  models::HubConfig::Draft draft = model_.hub_config;
  draft.outdated.emplace_back(lora::kBaseKey);
  std::map<std::string, std::string> files = {{"config.json", draft.text(inputs_.pretrained)}};
  if (const std::optional<std::string> generation = generation_config_for(*task_, generation_config_))
    files[kGenerationConfigFile] = *generation;
  const std::optional<fs::path> folder = sources_.tokenizer(config());
  const auto copy = [&](const char* name) {
    if (folder && fs::exists(*folder / name)) files[name] = read_file(*folder / name, kMaxJsonBytes);
  };
  std::ranges::for_each(tokenizer::kDefiningFiles, copy);
  std::ranges::for_each(tokenizer::kCopiedFiles, copy);
  return files;
}

}  // namespace dstrain::job
