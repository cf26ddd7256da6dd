#include "monitor/run_folder.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <random>
#include <thread>

#include "base/error.h"
#include "base/log.h"

namespace dstrain::monitor {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kMark = ".job-";
constexpr const char* kStagedModel = "model.partial";
constexpr const char* kReplacedModel = "model.replaced";

/// The summary is first, so that a folder that is half cleared does not pass for complete.
std::array<fs::path, 4> results_in(const fs::path& folder) {
  return {RunFolder::summary_in(folder), RunFolder::model_in(folder), folder / "predictions.json",
          RunFolder::metrics_in(folder)};
}

bool is_within(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(inner)).lexically_relative(fs::weakly_canonical(fs::absolute(outer)));
  return !relative.empty() && *relative.begin() != "..";
}

void refuse_to_replace_sources(const config::Config& config) {
  const fs::path& folder = config.train.output_dir;
  const std::optional<fs::path>& init_from = config.train.init_from;
  for (const auto& source :
       std::array<std::optional<fs::path>, 3>{config.model.pretrained, config.data.tokenizer, init_from}) {
    if (!source) continue;
    const bool is_this_run = source == init_from && is_within(*source, folder) && is_within(folder, *source);
    const bool is_checkpoint =
        is_within(*source, folder / "checkpoints") && fs::exists(*source / "manifest.json");
    if (is_this_run || is_checkpoint || is_within(*source, RunFolder::model_in(folder))) {
      throw InputError("this run starts from {}, which it would replace. Choose another train.output_dir",
                       source->string());
    }
  }
}

template <class Condition>
bool comes_true_within(std::chrono::seconds patience, const Condition& condition) {
  const auto end = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(100ms);
  }
  return true;
}

struct Kept {
  std::size_t bytes = 0;
  bool ends_with_evaluation = false;
};

/// Works back from the end, so that its time goes with the steps that are lost and not with those that are
/// kept.
Kept lines_up_to(std::string_view text, std::int64_t step, bool keeps_evaluation) {
  text = text.substr(0, text.rfind('\n') + 1);
  while (!text.empty()) {
    const std::size_t begin = text.substr(0, text.size() - 1).rfind('\n') + 1;
    if (const std::optional<MetricsLine> line = identify_metrics_line(text.substr(begin))) {
      const bool is_evaluation = line->step == step && line->is_evaluation;
      if (line->step <= step && (keeps_evaluation || !is_evaluation)) return {text.size(), is_evaluation};
    }
    text = text.substr(0, begin);
  }
  return {};
}

}  // namespace

RunFolder::RunFolder(const config::Config& config) : path_(config.train.output_dir) {
  refuse_to_replace_sources(config);
  lock();
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (!mark_.empty()) fs::remove(mark_, ignored);
}

// The system drops the lock when the process dies, so a dead job never blocks its restart; but the ranks of
// one that was killed a moment ago may still be on their way out. A file system without locks is no reason
// not to train.
void RunFolder::lock() {
  std::error_code error;
  fs::create_directories(path_, error);
  if (!error) lock_.reset(std::fopen((path_ / ".lock").c_str(), "ae"));
  if (!lock_) {
    throw InputError("cannot write to train.output_dir, {}: {}", path_.string(),
                     error ? error.message() : last_system_error());
  }
  const auto is_free = [&] {
    if (flock(fileno(lock_.get()), LOCK_EX | LOCK_NB) == 0) return true;
    if (errno == EWOULDBLOCK) return false;
    log::warn("{} cannot be locked ({}), so a second job there would take the run over from this one",
              path_.string(), last_system_error());
    return true;
  };
  if (!comes_true_within(3s, is_free)) {
    throw InputError("another job is writing to {}. Wait for it, or choose another train.output_dir",
                     path_.string());
  }
}

std::optional<fs::path> RunFolder::config_of_results() const {
  for (const fs::path& result : results_in(path_)) {
    if (!fs::exists(result) || fs::is_empty(result)) continue;
    if (fs::exists(config_in(path_))) return config_in(path_);
    throw InputError("{} is there already, from an unknown run. {}", result.string(), kWaysOut);
  }
  return std::nullopt;
}

std::string RunFolder::sign_in() {
  std::string name = fmt::format("{:08x}", std::random_device()());
  mark_ = path_ / (std::string(kMark) + name);
  if (!File(std::fopen(mark_.c_str(), "we")))
    throw InputError("cannot write to train.output_dir, {}: {}", path_.string(), last_system_error());
  return name;
}

// Opened, because a network file system answers `stat` from memory.
bool RunFolder::is_still_ours() const {
  return File(std::fopen(mark_.c_str(), "re")) != nullptr || (errno != ENOENT && errno != ESTALE);
}

void RunFolder::refuse_if_taken_over() const {
  if (!is_still_ours())
    throw SystemError("{} has been removed, or another job has taken it over", path_.string());
}

// Opening a folder makes an NFS client forget that a name in it did not exist.
void RunFolder::check_shared(const fs::path& folder, std::string_view mark) {
  const auto is_visible = [&] {
    std::error_code absent;
    if (fs::exists(folder / fmt::format("{}{}", kMark, mark), absent)) return true;
    fs::path above;
    for (const fs::path& name : fs::absolute(folder))
      const fs::directory_iterator opened(above /= name, absent);
    return false;
  };
  if (comes_true_within(5s, is_visible)) return;
  throw InputError(
      "train.output_dir, {}, is not the folder that rank 0 sees, and every rank writes a part of each "
      "checkpoint. Put it on a file system that all hosts share, or do without checkpoints: --set "
      "train.save_every=0",
      folder.string());
}

void RunFolder::begin(const config::Settings& settings) {
  for (const fs::path& result : results_in(path_)) fs::remove_all(result);
  open_for_results(settings);
}

bool RunFolder::resume(const config::Settings& settings, std::int64_t step) {
  fs::remove(summary_in(path_));
  flush_folder(path_);
  Kept kept;
  if (fs::exists(metrics_in(path_))) {
    {
      const MappedFile file(metrics_in(path_));
      kept = lines_up_to({reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()}, step,
                         /*keeps_evaluation=*/step < settings.config().train.steps);
    }
    fs::resize_file(metrics_in(path_), kept.bytes);
  }
  open_for_results(settings);
  return kept.ends_with_evaluation;
}

void RunFolder::open_for_results(const config::Settings& settings) {
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const fs::path name = entry.path().filename();
    if (name.string().starts_with(kMark) && name != mark_.filename()) fs::remove(entry);
  }
  write_file_atomically(config_in(path_), settings.to_saved_json());
  metrics_.reset(std::fopen(metrics_in(path_).c_str(), "ae"));
  if (!metrics_) fail_metrics();
}

void RunFolder::fail_metrics() const {
  throw SystemError("cannot write {}: {}", metrics_in(path_).string(), last_system_error());
}

void RunFolder::append_metrics(std::string_view json) {
  if (std::fputs(fmt::format("{}\n", json).c_str(), metrics_.get()) < 0 || std::fflush(metrics_.get()) != 0)
    fail_metrics();
}

void RunFolder::flush_metrics() const {
  if (fsync(fileno(metrics_.get())) != 0) fail_metrics();
}

fs::path RunFolder::stage_model() const {
  refuse_if_taken_over();
  fs::remove_all(path_ / kStagedModel);
  fs::create_directory(path_ / kStagedModel);
  return path_ / kStagedModel;
}

void RunFolder::commit_model() const {
  fs::remove_all(path_ / kReplacedModel);
  if (fs::exists(model_in(path_))) fs::rename(model_in(path_), path_ / kReplacedModel);
  fs::rename(path_ / kStagedModel, model_in(path_));
  flush_folder(path_);
  std::error_code still_open;
  fs::remove_all(path_ / kReplacedModel, still_open);
}

void RunFolder::write_summary(const Summary& summary) const {
  refuse_if_taken_over();
  flush_metrics();
  write_file_atomically(summary_in(path_), to_json(summary) + "\n");
}

}  // namespace dstrain::monitor
