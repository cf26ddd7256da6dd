#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint_dir.h"
#include "config/settings.h"
#include "monitor/appended_file.h"
#include "monitor/folder_lock.h"
#include "monitor/records.h"
#include "monitor/run_record.h"

namespace dstrain::monitor {

/// Writes a run's files in train.output_dir, on the leading rank. Every change goes through the run's
/// inventory, so it touches no file that dstrain did not write.
///
/// A run that overwrites another is *replacing* until it has trained weights to put on the disk. Until then
/// the other run is whole, and this one's config, metrics and best model wait in temporary folders. The other
/// run's model stays longer still, until there is a new model, and its best one until there is either.
class RunFolder {
 public:
  static constexpr std::string_view kWaysOut =
      "Choose another train.output_dir, or replace that run with --set train.resume=overwrite";

  /// Locks the folder for this job. Throws InputError if another job is using it, or if it holds another
  /// program's results under the names that a run writes.
  explicit RunFolder(const config::Config& config);

  /// Where a finished run's weights are: its model, or its adapter.
  static fs::path model_in(const fs::path& folder);
  /// The file of weights that a run of `config` writes, relative to its folder.
  static const char* weights_of(const config::Config& config) {
    return config.model.lora.is_on() ? kAdapterWeights : kModelWeights;
  }
  static fs::path config_in(const fs::path& folder) { return folder / kConfigFile; }
  static fs::path summary_in(const fs::path& folder) { return folder / kSummaryFile; }

  [[nodiscard]] const fs::path& path() const { return inventory_.folder(); }
  [[nodiscard]] FolderLock& lock() { return lock_; }
  [[nodiscard]] const checkpoint::CheckpointDir& checkpoints() const { return checkpoints_; }

  // What an earlier launch left.
  [[nodiscard]] RunRecord record() const { return RunRecord::of(inventory_.notes()); }
  [[nodiscard]] std::optional<SummaryHead> summary() const { return read_summary_head(summary_in(path())); }
  /// Whether it logged a step or wrote a result.
  [[nodiscard]] bool has_results() const;
  [[nodiscard]] bool has_model() const;
  /// Whether the model's file of weights has been replaced or edited. Reads all of it.
  [[nodiscard]] bool has_foreign_weights() const;
  /// Whether best/ holds a model that some run wrote there.
  [[nodiscard]] bool has_best_model() const;
  [[nodiscard]] bool has_work_to_lose() const {
    return has_model() || has_best_model() || !checkpoints_.steps().empty();
  }
  /// This run's best evaluation so far.
  [[nodiscard]] std::optional<Best> best() const { return parse_best(own_record().best); }
  /// Whether the file of weights in best/ is as it was written. Reads all of it.
  [[nodiscard]] bool owns_best_weights() const { return inventory_.owns(kBestFolder / weights_.filename()); }
  /// Its config as it wrote it: config.resolved.json, or a checkpoint's copy if the user has edited that.
  [[nodiscard]] std::optional<fs::path> recorded_config() const;

  // A launch that writes starts with one of these three.
  /// Starts a new run. Unless it `replaces` one, what an earlier attempt logged goes at once, and only its
  /// best model stays.
  void begin(const config::Settings& settings, const RunIdentity& identity, bool replaces);
  /// Keeps the metrics up to `step`, and a shorter run's model until it is replaced. Returns whether they end
  /// with that step's evaluation. The final one never counts, since its predictions may be missing.
  bool resume(const config::Settings& settings, const RunIdentity& identity, std::int64_t step);
  /// Prepares for `replace_evaluation`.
  void reopen();

  [[nodiscard]] bool is_replacing() const { return replacement_.has_value(); }
  /// Records the names of a model's small files, by having them written once into a temporary folder.
  void learn_model_files(const std::function<void(const fs::path&)>& describe_model_in);

  [[nodiscard]] fs::path metrics_file() const;
  /// Adds a line to metrics.jsonl, where it can be read at once.
  void append_metrics(std::string_view json);
  /// Puts the lines so far on the disk. Any thread may call it.
  void flush_metrics() const;

  /// Makes the checkpoint's temporary folder for the ranks to write their parts into.
  void stage_checkpoint(std::int64_t step, int ranks);
  void commit_checkpoint(std::int64_t step);
  /// Removes the checkpoints that were begun or withdrawn, while no save is under way.
  void remove_drafts();
  /// The same, and all else that a launch has begun to write. It ends a replacement that has not happened.
  void remove_temporaries();
  /// Records that the run has no checkpoint, once all were set aside, so that it may start again.
  void forget_saves();

  /// An empty folder to write the model into, from which `commit_model` moves it.
  [[nodiscard]] fs::path stage_model();
  void commit_model();
  /// The same for the best model, while no save is under way. `evaluation` is as for `write_summary`.
  [[nodiscard]] fs::path stage_best();
  void commit_best(const Best& best, const std::string& evaluation);
  /// A folder for the final evaluation's predictions, which go in with the summary.
  [[nodiscard]] fs::path stage_predictions();
  /// Writes summary.json, unless it is replacing. `evaluation` is a fingerprint of what the score was
  /// measured on.
  void write_summary(const Summary& summary, const std::string& evaluation);
  /// Gives a finished run another final score.
  void replace_evaluation(const config::Settings& settings, const tasks::Evaluation& score,
                          const std::string& evaluation);

 private:
  using Change = checkpoint::Inventory::Change;

  void refuse_other_programs_files(const config::Config& config) const;
  [[nodiscard]] RunRecord own_record() const { return replacement_ ? *replacement_ : record(); }
  /// Displaces any other job in the folder, and removes what earlier launches left unfinished.
  void take_over();
  // In these, `model` is the name of model/, adapter/ or best/, and `draft` of its temporary folder.
  [[nodiscard]] std::string stage_weights(const std::string& model);
  void set_aside_other_tokenizer(const std::string& model, const std::string& draft);
  [[nodiscard]] Change placement(const std::string& model, const std::string& draft);
  [[nodiscard]] Change placement_of_best();
  [[nodiscard]] Change removal(const std::string& model) const;
  /// The temporary name under which this launch writes `name`. `stage` lists it in the inventory first.
  [[nodiscard]] std::string staged(std::string_view name) const;
  [[nodiscard]] fs::path stage(std::string_view name);
  [[nodiscard]] checkpoint::Inventory::Move stage(const char* name, std::string_view content);
  bool cut_metrics(std::int64_t step, bool keeps_evaluation);
  [[nodiscard]] Change end_of_replaced_run();
  void commit_results(Change change, const RunRecord& record);

  FolderLock lock_;
  checkpoint::Inventory inventory_;
  checkpoint::CheckpointDir checkpoints_;
  std::optional<RunRecord> replacement_;  ///< This run's, while the folder still has the other's.
  fs::path weights_;                      ///< As `weights_of` gives it.
  std::vector<std::string> model_files_;
  std::string staged_model_;
  std::string staged_best_;  ///< Empty once it is in place.
  std::optional<AppendedFile> metrics_;
};

}  // namespace dstrain::monitor
