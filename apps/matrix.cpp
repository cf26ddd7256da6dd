#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <set>

#include "base/log.h"
#include "commands.h"
#include "config/report.h"
#include "job/catalog.h"
#include "matrix/outcome.h"
#include "matrix/section.h"
#include "train/scratch.h"

namespace dstrain::app {
namespace {

using matrix::Outcome;
using matrix::Trial;
using Verdict = Outcome::Verdict;

void refuse_to_replace_other_files(const fs::path& junit) {
  std::error_code absent;
  if (!fs::exists(junit, absent)) return;
  if (fs::is_regular_file(junit, absent)) {
    std::string start(1024, '\0');
    const std::streamsize size = std::ifstream(junit).read(start.data(), std::ssize(start)).gcount();
    if (size == 0 || start.find("<testsuite") != std::string::npos) return;
  }
  throw InputError(
      "{} is not a JUnit report, and the matrix's would take its place. Set matrix.junit to another file",
      junit.string());
}

/// Runs the rows in turn, and compares each with the first that it should agree with. Only the leader knows
/// the verdicts.
class Matrix {
 public:
  Matrix(const comm::World& world, matrix::Section section)
      : world_(world), rows_(std::move(section.rows)), options_(section.options), scratch_(world) {
    std::set<std::string> said;
    for (const matrix::Row& row : rows_) {
      outcomes_.push_back({.name = row.name});
      if (world.leads()) previews_.push_back(preview(row, said));
    }
  }

  /// `config` is what the rows start from.
  void run(const config::Request& config) {
    for (std::size_t index = 0; index < rows_.size(); ++index) {
      Outcome& outcome = outcomes_[index];
      outcome.verdict = Verdict::kRunning;
      write_junit();
      if (index == 0) print(world_, matrix::table_heading());
      const auto start = std::chrono::steady_clock::now();
      settle(index);
      outcome.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      world_.on_leader([&] {
        print(world_, matrix::table_row(index + 1, outcome));
        discard_runs_up_to(index);
      });
    }
    if (devices_.empty()) fail_rows_refused_as(config);
    write_junit();
    world_.on_leader([&] { conclude(); });
  }

 private:
  [[nodiscard]] fs::path folder_of(std::size_t index) const {
    return scratch_.path() / std::to_string(index + 1);
  }

  /// The config that a row will run, unless it is refused. Prints those of its warnings that are new.
  std::optional<config::Config> preview(const matrix::Row& row, std::set<std::string>& said) const {
    try {
      const config::Settings written(row.request, job::catalog());
      for (const std::string& warning : written.warnings()) {
        if (said.insert(warning).second) log::warn("{}", warning);
      }
      return config::Settings(matrix::shortened(row.request, options_.updates, scratch_.path()),
                              job::catalog())
          .config();
    } catch (const InputError&) {
      return std::nullopt;  // Its turn will come to say why.
    }
  }

  void settle(std::size_t index) {
    const matrix::Row& row = rows_[index];
    Outcome& outcome = outcomes_[index];
    try {
      // A mistake in a key that the trial overrules must count too.
      world_.together([&] { const config::Settings written(row.request, job::catalog()); });
      Trial trial = matrix::run_trial(world_, row.request, options_.updates, folder_of(index));
      outcome.updates = trial.updates;
      outcome.notes = trial.notes;
      devices_.insert(trial.device);
      if (row.expects_rejection)
        throw SystemError("it is in matrix.expect_reject, but it was accepted and ran");
      world_.on_leader([&] { compare(index, std::move(trial)); });
      outcome.verdict = Verdict::kPassed;
    } catch (const Error& error) {
      const bool is_expected = row.expects_rejection && error.status() == ExitStatus::kBadInput;
      outcome.verdict = is_expected ? Verdict::kRejected : Verdict::kFailed;
      outcome.reason = error.what();
    }
  }

  /// Where no row has trained, a fault that all share, such as missing data, would pass for their rejection.
  void fail_rows_refused_as(const config::Request& config) {
    if (std::ranges::count(outcomes_, Verdict::kRejected, &Outcome::verdict) == 0) return;
    try {
      matrix::run_trial(world_, config, options_.updates, folder_of(rows_.size()));
    } catch (const Error& shared) {
      for (Outcome& outcome : outcomes_) {
        if (outcome.verdict != Verdict::kRejected || outcome.reason.find(shared.what()) == std::string::npos)
          continue;
        outcome.verdict = Verdict::kFailed;
        outcome.reason = fmt::format("the config is refused without this row's keys too: {}", shared.what());
      }
    }
  }

  void compare(std::size_t index, Trial trial) {
    const auto reference = std::ranges::find_if(
        references_, [&](const auto& entry) { return matrix::should_agree(entry.second, trial); });
    if (reference == references_.end()) {
      references_.emplace(index, std::move(trial));
      return;
    }
    const matrix::Comparison comparison = matrix::compare(trial, reference->second, options_.tolerance);
    Outcome& outcome = outcomes_[index];
    outcome.reference = reference->first + 1;
    outcome.differences = comparison.differences;
    if (!comparison.mismatch.empty())
      throw SystemError("it disagrees with row {}: {}", outcome.reference, comparison.mismatch);
  }

  /// Keeps on disk only the weights that a later row may be compared with.
  void discard_runs_up_to(std::size_t index) {
    if (!references_.contains(index)) fs::remove_all(folder_of(index));
    std::erase_if(references_, [&](const auto& entry) {
      const bool is_needed =
          std::ranges::any_of(std::span(previews_).subspan(index + 1), [&](const auto& later) {
            return later && matrix::is_same_experiment(*later, entry.second.requested);
          });
      if (!is_needed) fs::remove_all(entry.second.folder);
      return !is_needed;
    });
  }

  void write_junit() const {
    world_.on_leader([&] { write_file_atomically(options_.junit, matrix::to_junit(outcomes_)); });
  }

  void conclude() const {
    const auto count = [&](Verdict verdict) {
      return std::ranges::count(outcomes_, verdict, &Outcome::verdict);
    };
    const std::vector<std::string> devices(devices_.begin(), devices_.end());
    print(world_,
          fmt::format("{} ok, {} rejected as expected, {} failed; ranks: {}, device: {}; JUnit XML: {}\n",
                      count(Verdict::kPassed), count(Verdict::kRejected), count(Verdict::kFailed),
                      world_.size(), devices.empty() ? "none" : config::join(devices, " and "),
                      options_.junit.string()));
    const auto first = std::ranges::find(outcomes_, Verdict::kFailed, &Outcome::verdict);
    if (first == outcomes_.end()) return;
    throw SystemError("{} of {} rows failed. The first is row {}, {}: {}", count(Verdict::kFailed),
                      rows_.size(), first - outcomes_.begin() + 1, first->name, first->reason);
  }

  const comm::World& world_;
  std::vector<matrix::Row> rows_;
  matrix::Options options_;
  train::Scratch scratch_;
  std::vector<Outcome> outcomes_;
  std::vector<std::optional<config::Config>> previews_;
  std::map<std::size_t, Trial> references_;  ///< By the index of their row.
  std::set<std::string> devices_;
};

void run_matrix(const comm::World& world, config::Request request) {
  train_on(world, request);
  matrix::Section section;
  world.together([&] { section = matrix::read_section(request, job::catalog().keys()); });
  for (const std::string& warning : section.warnings) log::warn("{}", warning);
  world.on_leader([&] { refuse_to_replace_other_files(section.options.junit); });
  Matrix(world, std::move(section)).run(request);
}

}  // namespace

Action matrix_command(CLI::App& /*parser*/, config::Request& request) {
  return [&request](const comm::World& world) { run_matrix(world, request); };
}

}  // namespace dstrain::app
