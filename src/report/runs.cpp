#include "report/runs.h"

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_file.h"
#include "base/log.h"
#include "base/units.h"
#include "config/parser.h"
#include "monitor/metrics_file.h"
#include "monitor/run_record.h"
#include "report/confusion.h"
#include "report/history.h"

namespace dstrain::report {
namespace {

using Json = nlohmann::json;
using monitor::kMetricsFile;

constexpr std::size_t kMostRuns = 64;
constexpr std::int64_t kLargestFile = 4 << 20;

bool has_begun(const fs::path& folder) {
  std::error_code unreadable;
  return fs::is_regular_file(folder / kMetricsFile, unreadable);
}

bool is_folder(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_directory(path, unreadable);
}

void require_run(const fs::path& folder) {
  if (has_begun(folder)) return;
  std::error_code error;
  if (!is_folder(folder))
    throw InputError("{} is not a folder. Name a run's train.output_dir", folder.string());
  if (std::ranges::any_of(fs::directory_iterator(folder, error), has_begun)) {
    throw InputError("{} is not a run, but holds some. Name them, as in {}", folder.string(),
                     (folder / "*").string());
  }
  throw InputError("{} has no {}, so it holds no run that has begun to train", folder.string(), kMetricsFile);
}

/// The shortest end of `path` that none of the other `paths` has.
std::string name_among(const fs::path& path, std::span<const fs::path> paths) {
  fs::path name = path.filename();
  for (fs::path rest = path.parent_path(); rest.has_filename(); rest = rest.parent_path()) {
    const auto ends_alike = [&](const fs::path& other) {
      return other.string().ends_with("/" + name.string());
    };
    if (std::ranges::count_if(paths, ends_alike) == 1) break;
    name = rest.filename() / name;
  }
  return name;
}

/// Empty if the file is missing, and with a note if it is of no use.
Json read_object(const fs::path& file, std::vector<std::string>& notes) {
  if (!fs::exists(file)) return Json::object();
  try {
    Json object = parse_json(read_text_file(file, kLargestFile));
    if (object.is_object()) return object;
    notes.push_back(fmt::format("{} is not a JSON object, and is left out", file.filename().string()));
  } catch (const InputError& error) {
    notes.emplace_back(error.what());
  }
  return Json::object();
}

void flatten(const config::Node& object, const std::string& prefix, Json& values) {
  for (const config::Node& value : object.children) {
    if (value.is(config::Node::Kind::kObject)) {
      flatten(value, prefix + value.name + ".", values);
    } else if (value.name != "api_key") {  // Pages get passed around.
      values[prefix + value.name] = value.is(config::Node::Kind::kText) ? value.text : to_line(value);
    }
  }
}

/// By dotted key. Empty if the file is missing, and with a note if it is of no use.
Json read_config(const fs::path& file, std::vector<std::string>& notes) {
  Json values = Json::object();
  if (!fs::exists(file)) return values;
  try {
    config::Report ignored;
    flatten(config::parse_config(read_text_file(file, config::kMaxFileBytes), file.string(), ignored), "",
            values);
  } catch (const InputError& error) {
    notes.push_back(
        fmt::format("{} is not a JSON object, and is left out: {}", file.filename().string(), error.what()));
  }
  return values;
}

/// Null if the file is missing, and with a note if it is of no use.
Json read_classes(const fs::path& file, std::vector<std::string>& notes) {
  try {
    if (fs::exists(file)) return read_confusion(file);
  } catch (const InputError& error) {
    notes.emplace_back(error.what());
  }
  return nullptr;
}

std::int64_t last_written_s(const fs::path& file) {
  const auto time = std::chrono::file_clock::to_sys(fs::last_write_time(file));
  return std::chrono::duration_cast<std::chrono::seconds>(time.time_since_epoch()).count();
}

Json read_run(const fs::path& folder) {
  std::vector<std::string> notes;
  // Before the steps, so that a run that ends meanwhile is not shown as complete with some missing.
  Json summary = read_object(folder / monitor::kSummaryFile, notes);
  History history;
  const monitor::MetricsDamage damage = monitor::read_metrics(
      folder / kMetricsFile,
      {[&](const monitor::StepRecord& step) { history.add(step); },
       [&](std::int64_t step, const tasks::Evaluation& evaluation) { history.add(step, evaluation); }});
  if (damage.torn) notes.push_back(fmt::format("{} ends in half a line, which is left out", kMetricsFile));
  if (damage.lines > 0) {
    notes.push_back(
        fmt::format("{} has lines that are damaged or out of order, and left out: {}, from line {} on",
                    kMetricsFile, format_count(damage.lines), damage.first_line));
  }
  // A run that was resumed has gone past the summary of its last launch.
  if (summary.contains("steps") && summary["steps"] < history.last_step()) summary.clear();

  Json run = history.to_json();
  run["written"] = last_written_s(folder / kMetricsFile);
  if (Json best = read_classes(folder / monitor::kBestFolder / monitor::kConfusionFile, notes);
      !best.is_null()) {
    best["is_best"] = true;
    run["confusion"] = std::move(best);
  } else if (summary.contains("eval")) {
    run["confusion"] = read_classes(folder / monitor::kConfusionFile, notes);
  }
  run["summary"] = std::move(summary);
  run["config"] = read_config(folder / monitor::kConfigFile, notes);
  run["notes"] = notes;
  for (const std::string& note : notes) log::warn("{}: {}", folder.string(), note);
  return run;
}

}  // namespace

Json read_runs(std::span<const fs::path> folders) {
  std::vector<fs::path> given;
  std::vector<fs::path> paths;
  for (const fs::path& folder : folders) {
    if (!has_begun(folder) && std::ranges::any_of(folders, has_begun) && fs::exists(folder)) {
      log::warn("{} is left out, because {}", folder.string(),
                is_folder(folder) ? "its run has not begun to train" : "it is not a folder");
      continue;
    }
    require_run(folder);
    if (std::ranges::count(paths, fs::canonical(folder)) > 0) continue;
    given.push_back(folder);
    paths.push_back(fs::canonical(folder));
    if (paths.size() > kMostRuns) throw InputError("a page shows at most {} runs. Name fewer", kMostRuns);
  }
  Json runs = Json::array();
  for (std::size_t index = 0; index < paths.size(); ++index) {
    Json& run = runs.emplace_back(read_run(given[index]));
    run["name"] = name_among(paths[index], paths);
    run["path"] = given[index].string();
  }
  return runs;
}

}  // namespace dstrain::report
