#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "config/settings.h"
#include "monitor/records.h"

namespace dstrain::monitor {

/// train.output_dir, in which only the leading rank touches anything but checkpoints. Files that a run does
/// not write are never touched.
class RunFolder {
 public:
  static constexpr std::string_view kWaysOut =
      "Choose another train.output_dir, or replace that run with --set train.resume=overwrite";

  /// Locks the folder for this job. Throws InputError if another job is using it.
  explicit RunFolder(const config::Config& config);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  /// Where a finished run's weights are.
  static fs::path model_in(const fs::path& folder) { return folder / "model"; }
  static fs::path config_in(const fs::path& folder) { return folder / "config.resolved.json"; }
  static fs::path summary_in(const fs::path& folder) { return folder / "summary.json"; }
  static fs::path metrics_in(const fs::path& folder) { return folder / "metrics.jsonl"; }

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::optional<FinishedRun> finished_run() const {
    return read_finished_run(summary_in(path_));
  }
  /// The config of the run that wrote the results here, if there are any. Throws InputError if it is missing.
  [[nodiscard]] std::optional<fs::path> config_of_results() const;

  /// Leaves a mark that only this job has, and returns its name. `begin` and `resume` remove all others'.
  /// Where locks do not reach across hosts, that is how the earlier of two jobs learns that it must stop.
  std::string sign_in();
  [[nodiscard]] bool is_still_ours() const;
  void refuse_if_taken_over() const;
  /// For any rank. Throws InputError if it cannot see the mark that the leader has left.
  static void check_shared(const fs::path& folder, std::string_view mark);

  /// Removes what an earlier attempt wrote, and writes config.resolved.json.
  void begin(const config::Settings& settings);
  /// Keeps the metrics up to `step`, and a shorter run's model until it is replaced. Returns whether they end
  /// with that step's evaluation. The final one never counts, since its predictions may be missing.
  bool resume(const config::Settings& settings, std::int64_t step);

  /// Adds a line to metrics.jsonl, where it can be read at once.
  void append_metrics(std::string_view json);
  /// Puts the lines so far on the disk. Any thread may call it.
  void flush_metrics() const;
  /// An empty folder to write the model into, which `commit_model` then renames.
  [[nodiscard]] fs::path stage_model() const;
  void commit_model() const;
  void write_summary(const Summary& summary) const;

 private:
  struct Close {
    void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
  };
  using File = std::unique_ptr<std::FILE, Close>;

  void lock();
  void open_for_results(const config::Settings& settings);
  [[noreturn]] void fail_metrics() const;

  fs::path path_;
  fs::path mark_;
  File lock_;
  File metrics_;
};

}  // namespace dstrain::monitor
