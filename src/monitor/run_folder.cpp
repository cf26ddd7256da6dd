#include "monitor/run_folder.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "checkpoint/manifest.h"
#include "checkpoint/model_folder.h"
#include "monitor/metrics_file.h"
#include "tokenizer/file_names.h"

namespace dstrain::monitor {
namespace {

using checkpoint::Inventory;
using Kind = Inventory::Kind;

bool has_content(const fs::path& file) {
  std::error_code absent;
  return fs::exists(file, absent) && !fs::is_empty(file, absent);
}

bool is_within(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(inner)).lexically_relative(fs::weakly_canonical(fs::absolute(outer)));
  return !relative.empty() && *relative.begin() != "..";
}

/// The name in `draft` of best/'s scores.
std::string scores_in(const std::string& draft) {
  return draft + fs::path(kBestScoresFile).filename().string();
}

/// Throws InputError if the run would overwrite what it starts from. Returns the run's folder.
fs::path refuse_to_replace_sources(const config::Config& config) {
  const fs::path& folder = config.train.output_dir;
  const std::optional<fs::path>& init_from = config.train.init_from;
  const bool replaces_best = config.train.eval_every > 0 || has_content(folder / kBestScoresFile);
  for (const auto& source :
       std::array<std::optional<fs::path>, 3>{config.model.pretrained, config.data.tokenizer, init_from}) {
    if (!source) continue;
    const bool is_this_run = source == init_from && is_within(*source, folder) && is_within(folder, *source);
    const bool is_checkpoint =
        is_within(*source, folder / "checkpoints") && fs::exists(*source / "manifest.json");
    if (is_this_run || is_checkpoint || is_within(*source, folder / kModelFolder) ||
        is_within(*source, RunFolder::model_in(folder)) ||
        (replaces_best && is_within(*source, folder / kBestFolder))) {
      throw InputError("this run starts from {}, which it would replace. Choose another train.output_dir",
                       source->string());
    }
  }
  return folder;
}

}  // namespace

fs::path RunFolder::model_in(const fs::path& folder) {
  std::error_code absent;
  const bool has_adapter = fs::exists(folder / kAdapterFolder / checkpoint::kMergedConfigFile, absent);
  return folder / (has_adapter ? kAdapterFolder : kModelFolder);
}

RunFolder::RunFolder(const config::Config& config)
    : lock_(refuse_to_replace_sources(config)),
      inventory_(open_inventory(config.train.output_dir)),
      checkpoints_(config.train.output_dir),
      weights_(weights_of(config)) {
  inventory_.recover();
  if (!holds_run(inventory_)) refuse_other_programs_files(config);
}

void RunFolder::refuse_other_programs_files(const config::Config& config) const {
  std::optional<fs::path> foreign = checkpoints_.find_foreign();
  for (const char* name : {kSummaryFile, kMetricsFile, kPredictionsFile, kConfusionFile, kModelConfig,
                           kModelWeights, weights_.c_str()}) {
    if (has_content(path() / name)) foreign = path() / name;
  }
  if (const fs::path best = path() / kBestFolder / weights_.filename();
      config.train.eval_every > 0 && has_content(best))
    foreign = best;
  if (!foreign) return;
  throw InputError(
      "{} was not written by dstrain, and a run needs that name. Choose another train.output_dir, or move it",
      foreign->string());
}

bool RunFolder::has_results() const {
  return has_model() || has_best_model() || summary() ||
         (inventory_.lists(kMetricsFile) && has_content(path() / kMetricsFile));
}

bool RunFolder::has_model() const {
  return (inventory_.lists(kModelWeights) &&
          checkpoint::has_content(path() / kModelFolder, checkpoint::Content::kWeights)) ||
         (inventory_.lists(kAdapterWeights) && checkpoint::is_adapter(path() / kAdapterFolder));
}

bool RunFolder::has_best_model() const {
  return std::ranges::any_of(std::array{kModelWeights, kAdapterWeights}, [&](const fs::path& weights) {
    const fs::path name = kBestFolder / weights.filename();
    return inventory_.lists(name) && has_content(path() / name);
  });
}

bool RunFolder::has_foreign_weights() const {
  return fs::is_regular_file(fs::symlink_status(path() / weights_)) && !inventory_.owns(weights_);
}

std::optional<fs::path> RunFolder::recorded_config() const {
  if (inventory_.owns(kConfigFile)) return config_in(path());
  for (const std::int64_t step : checkpoints_.steps()) {
    if (fs::exists(config_in(checkpoints_.path_of(step)))) return config_in(checkpoints_.path_of(step));
  }
  return std::nullopt;
}

void RunFolder::take_over() {
  lock_.refuse_if_taken_over();
  const bool found_other_job = lock_.remove_other_marks();
  remove_temporaries();
  if (!found_other_job || !inventory_.owns(kMetricsFile)) return;
  // A job that is still running learns of this at its next save. Until then it appends to the file that it
  // has open.
  fs::copy_file(path() / kMetricsFile, stage(kMetricsFile));
  inventory_.apply({.moves = {{staged(kMetricsFile), kMetricsFile, Kind::kGrowing}}});
}

void RunFolder::remove_drafts() {
  checkpoints_.remove_drafts();
  inventory_.remove_temporaries(checkpoint::CheckpointDir::kName);
}

void RunFolder::remove_temporaries() {
  checkpoints_.remove_drafts();
  inventory_.remove_temporaries();
}

std::string RunFolder::staged(std::string_view name) const {
  return fmt::format("partial-{}/{}", lock_.name(), name);
}

fs::path RunFolder::stage(std::string_view name) {
  lock_.refuse_if_taken_over();
  inventory_.reserve({staged(""), staged(name)});
  fs::create_directories(path() / staged(""));
  return path() / staged(name);
}

Inventory::Move RunFolder::stage(const char* name, std::string_view content) {
  write_file_atomically(stage(name), content);
  return {staged(name), name};
}

void RunFolder::begin(const config::Settings& settings, const RunIdentity& identity, bool replaces) {
  take_over();
  replacement_ = {.identity = identity, .is_overwriting = settings.config().train.overwrite};
  static_cast<void>(stage(kConfigFile, settings.to_saved_json()));
  metrics_.emplace(stage(kMetricsFile));
  if (replaces) return;
  if (has_best_model()) {
    replacement_->best = record().best;
    replacement_->best_evaluation = record().best_evaluation;
  }
  inventory_.apply(end_of_replaced_run());
  remove_temporaries();
}

// The summary goes first, so that a folder that is half changed does not pass for complete.
RunFolder::Change RunFolder::end_of_replaced_run() {
  DS_ASSERT(replacement_ && metrics_);
  if (inventory_.lists(kSummaryFile)) inventory_.free_name(kSummaryFile);
  Change change{
      .moves = {{staged(kConfigFile), kConfigFile}, {staged(kMetricsFile), kMetricsFile, Kind::kGrowing}},
      .notes = replacement_->notes()};
  for (const std::int64_t step : checkpoints_.steps()) {
    if (checkpoints_.is_removable(step)) {
      change.add(checkpoints_.removal(step));
    } else {
      checkpoints_.set_aside(step, "replaced");
    }
  }
  if (!staged_best_.empty()) change.add(placement_of_best());
  replacement_.reset();
  metrics_->note_rename(path() / kMetricsFile);
  return change;
}

bool RunFolder::resume(const config::Settings& settings, const RunIdentity& identity, std::int64_t step) {
  take_over();
  if (inventory_.lists(kSummaryFile) || summary()) inventory_.free_name(kSummaryFile);
  RunRecord resumed{.identity = identity,
                    .best = record().best,
                    .best_evaluation = record().best_evaluation,
                    .is_saved = step > 0,
                    .is_overwriting = settings.config().train.overwrite};
  if (identity.weights.empty()) resumed.identity.weights = record().identity.weights;  // They may be gone.
  inventory_.apply({.moves = {stage(kConfigFile, settings.to_saved_json())}, .notes = resumed.notes()});
  remove_temporaries();
  return cut_metrics(step, /*keeps_evaluation=*/step < settings.config().train.steps);
}

void RunFolder::reopen() { take_over(); }

bool RunFolder::cut_metrics(std::int64_t step, bool keeps_evaluation) {
  const fs::path file = path() / kMetricsFile;
  inventory_.open_for_append(kMetricsFile);
  const bool ends_with_evaluation = truncate_metrics(file, step, keeps_evaluation);
  metrics_.emplace(file);
  return ends_with_evaluation;
}

void RunFolder::learn_model_files(const std::function<void(const fs::path&)>& describe_model_in) {
  model_files_ = inventory_.names_written_by(describe_model_in, fmt::format(".partial-{}", lock_.name()));
}

fs::path RunFolder::metrics_file() const {
  return path() / (is_replacing() ? staged(kMetricsFile) : kMetricsFile);
}

void RunFolder::append_metrics(std::string_view json) {
  DS_ASSERT(metrics_);
  metrics_->write(fmt::format("{}\n", json));
  metrics_->flush();
}

void RunFolder::flush_metrics() const {
  if (metrics_) metrics_->sync();
}

// On a network file system, ranks that race to make a folder can each be told that it is there and is none.
void RunFolder::stage_checkpoint(std::int64_t step, int ranks) {
  lock_.refuse_if_taken_over();
  const fs::path draft = checkpoints_.draft_of(step, lock_.name());
  const std::string folder =
      fmt::format("{}/{}/", checkpoint::CheckpointDir::kName, draft.filename().string());
  std::vector<std::string> names = {folder, folder + kConfigFile,
                                    folder + std::string(checkpoint::kManifestFile)};
  for (const std::string& name : model_files_) names.push_back(folder + name);
  for (int rank = 0; rank < ranks; ++rank) names.push_back(folder + checkpoint::part_file(rank));
  inventory_.reserve(names);
  fs::create_directories(draft);
}

void RunFolder::commit_checkpoint(std::int64_t step) {
  if (replacement_) {
    replacement_->is_saved = true;
    Change change = checkpoints_.publication(step, lock_.name());
    change.add(end_of_replaced_run());
    return inventory_.apply(std::move(change));
  }
  checkpoints_.publish(step, lock_.name(), inventory_);
  RunRecord saved = record();
  if (step > 0 && !std::exchange(saved.is_saved, true)) inventory_.apply({.notes = saved.notes()});
}

void RunFolder::forget_saves() {
  RunRecord unsaved = record();
  unsaved.is_saved = false;
  inventory_.apply({.notes = unsaved.notes()});
}

// Inside the model's folder if there is one, since that may be a link to another disk.
std::string RunFolder::stage_weights(const std::string& model) {
  lock_.refuse_if_taken_over();
  std::string draft =
      fmt::format("{}{}.partial-{}/", model, fs::is_directory(path() / model) ? "/" : "", lock_.name());
  std::vector<std::string> names = {draft, draft + weights_.filename().string()};
  for (const std::string& name : model_files_) names.push_back(draft + name);
  inventory_.reserve(names);
  fs::create_directory(path() / draft);
  return draft;
}

fs::path RunFolder::stage_model() {
  staged_model_ = stage_weights(weights_.parent_path());
  return path() / staged_model_;
}

fs::path RunFolder::stage_best() {
  staged_best_ = stage_weights(kBestFolder);
  inventory_.reserve({scores_in(staged_best_), staged_best_ + kConfusionFile});
  return path() / staged_best_;
}

// Files that the user added for the old tokenizer stay in place for as long as it is the model's.
void RunFolder::set_aside_other_tokenizer(const std::string& model, const std::string& draft) {
  const auto is_written = [&](const char* name) { return std::ranges::count(model_files_, name) > 0; };
  const bool is_the_same = std::ranges::all_of(tokenizer::kDefiningFiles, [&](const char* name) {
    if (!inventory_.lists(model + name)) return !is_written(name);
    return checkpoint::is_as_written(path() / (draft + name), inventory_.files().at(model + name));
  });
  if (is_the_same) return;
  for (const char* name : tokenizer::kDefiningFiles) {
    if (!is_written(name) && !inventory_.owns(model + name)) inventory_.free_name(model + name);
  }
}

RunFolder::Change RunFolder::removal(const std::string& model) const {
  Change change;
  for (const auto& [name, written] : inventory_.files()) {
    if (name.starts_with(model)) change.removals.insert({{name, written}, {model, std::nullopt}});
  }
  return change;
}

// The weights come last, so that a folder that has them has the rest.
RunFolder::Change RunFolder::placement(const std::string& model, const std::string& draft) {
  set_aside_other_tokenizer(model, draft);
  Change change = removal(model);
  change.removals.erase(model);
  for (const std::string& name : model_files_)
    change.moves.push_back({draft + name, model + name, Kind::kEditable});
  change.moves.push_back({draft + weights_.filename().string(), model + weights_.filename().string()});
  for (const Inventory::Move& move : change.moves) change.removals.erase(move.to);
  return change;
}

RunFolder::Change RunFolder::placement_of_best() {
  const std::string draft = std::exchange(staged_best_, "");
  Change change = placement(fs::path(kBestFolder) / "", draft);
  change.moves.push_back({scores_in(draft), kBestScoresFile});
  change.removals.erase(kBestScoresFile);
  if (fs::exists(path() / (draft + kConfusionFile))) {
    const std::string name = fs::path(kBestFolder) / kConfusionFile;
    change.moves.push_back({draft + kConfusionFile, name});
    change.removals.erase(name);
  }
  return change;
}

void RunFolder::commit_best(const Best& best, const std::string& evaluation) {
  lock_.refuse_if_taken_over();
  write_file_atomically(path() / scores_in(staged_best_), to_json(best) + "\n");
  if (!best.eval.confusion.empty())
    write_file_atomically(path() / (staged_best_ + kConfusionFile), best.eval.confusion);
  RunRecord chosen = own_record();
  chosen.best = to_json(best);
  chosen.best_evaluation = evaluation;
  if (is_replacing()) {
    replacement_ = chosen;
    return;
  }
  Change change = placement_of_best();
  change.notes = chosen.notes();
  inventory_.apply(std::move(change));
  inventory_.remove_temporaries(kBestFolder);
}

// The old predictions are the old model's.
void RunFolder::commit_model() {
  lock_.refuse_if_taken_over();
  const bool has_own_best = best().has_value();
  Change change = is_replacing() ? end_of_replaced_run() : Change();
  for (const char* name : kEvaluationFiles) {
    if (inventory_.lists(name)) inventory_.free_name(name);
  }
  change.add(placement(weights_.parent_path() / "", staged_model_));
  // A run may replace one that had an adapter where it has a model, or the other way round.
  change.add(removal(fs::path(weights_ == kModelWeights ? kAdapterFolder : kModelFolder) / ""));
  if (!has_own_best) change.add(removal(fs::path(kBestFolder) / ""));
  inventory_.apply(std::move(change));
  remove_temporaries();
}

fs::path RunFolder::stage_predictions() {
  fs::path folder;
  for (const char* name : kEvaluationFiles) folder = stage(name).parent_path();
  return folder;
}

void RunFolder::commit_results(Change change, const RunRecord& record) {
  for (const char* name : kEvaluationFiles) {
    if (fs::exists(path() / staged(name))) change.moves.insert(change.moves.begin(), {staged(name), name});
  }
  change.notes = record.notes();
  flush_metrics();
  inventory_.apply(std::move(change));
  remove_temporaries();
  inventory_.record_checksums();
}

void RunFolder::write_summary(const Summary& summary, const std::string& evaluation) {
  if (is_replacing()) return;
  RunRecord ended = record();
  ended.evaluation = evaluation;
  ended.is_overwriting = ended.is_overwriting && summary.status == Summary::Status::kInterrupted;
  commit_results({.moves = {stage(kSummaryFile, to_json(summary) + "\n")}}, ended);
}

void RunFolder::replace_evaluation(const config::Settings& settings, const tasks::Evaluation& score,
                                   const std::string& evaluation) {
  const std::int64_t step = summary().value().steps;
  const std::string rescored = with_evaluation(summary_in(path()), score) + "\n";
  cut_metrics(step, /*keeps_evaluation=*/false);
  append_metrics(to_json(step, score));
  RunRecord scored = record();
  scored.evaluation = evaluation;
  commit_results({.moves = {stage(kConfigFile, settings.to_saved_json()), stage(kSummaryFile, rescored)}},
                 scored);
}

}  // namespace dstrain::monitor
