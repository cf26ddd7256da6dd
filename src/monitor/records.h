#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "nn/routing.h"
#include "tasks/evaluation.h"

/// What a run reports, and its form in metrics.jsonl and summary.json.
namespace dstrain::monitor {

/// Where a step's time went, on the leader's main stream.
struct Breakdown {
  double forward_ms = 0;
  double backward_ms = 0;
  double reduce_ms = 0;  ///< The part of the gradient reductions that did not overlap with backward.
  double update_ms = 0;
};

struct StepRecord {
  std::int64_t step = 0;  ///< From 1.
  float loss = 0;
  float grad_norm = 0;
  float lr = 0;
  float loss_scale = 1;
  bool skipped = false;
  std::vector<std::int64_t>
      skipping_workers;      ///< Those of DiLoCo's that skipped a step which others applied.
  std::int64_t samples = 0;  ///< So far.
  std::int64_t tokens = 0;   ///< So far, without padding.
  double step_ms = 0;
  std::int64_t comm_bytes = 0;
  std::optional<nn::Routing> routing;
  std::vector<std::int64_t> sample_numbers;  ///< Under debug.log_samples.
  std::optional<Breakdown> breakdown;        ///< Under wall_clock_breakdown.
};

/// The evaluation whose model is in best/.
struct Best {
  std::int64_t step = 0;
  std::string metric;  ///< The score that it was chosen by.
  tasks::Evaluation eval;
};

struct Summary {
  enum class Status : std::uint8_t { kComplete, kDiverged, kStopped, kInterrupted };
  Status status = Status::kComplete;
  std::string diagnosis;  ///< Why it diverged.
  std::int64_t steps = 0;
  std::int64_t spent_patience = 0;  ///< The train.patience that ended it, or 0.
  std::int64_t skipped_steps = 0;
  std::string device;
  std::string device_name;
  int ranks = 1;
  std::int64_t parameters = 0;
  std::int64_t frozen_parameters = 0;
  std::uint64_t data_fingerprint = 0;
  double samples_per_s = 0;
  double tokens_per_s = 0;
  double first_step_s = 0;
  double save_stall_s = 0;  ///< The longest that a checkpoint held up training.
  std::int64_t peak_device_bytes = 0;
  std::int64_t peak_host_bytes = 0;
  std::optional<tasks::Evaluation> eval;
  std::optional<Best> best;
};

// Each is one line, but for the summary. Numbers that are not finite become null.
std::string to_json(const StepRecord& record);
std::string to_json(const tasks::Evaluation& evaluation);
std::string to_json(std::int64_t step, const tasks::Evaluation& evaluation);
std::string to_json(const Best& best);
std::string to_json(const Summary& summary);

/// Reads back what `to_json` wrote. None for any other text.
std::optional<Best> parse_best(std::string_view json);

std::string fingerprint_text(std::uint64_t fingerprint);

/// What a later launch needs of a summary.
struct SummaryHead {
  Summary::Status status = Summary::Status::kComplete;
  std::int64_t steps = 0;
  std::string data_fingerprint;
  bool has_predictions = false;
  std::int64_t spent_patience = 0;
};

/// None unless `summary` is there, and is a run's.
std::optional<SummaryHead> read_summary_head(const fs::path& summary);
/// The same for a run that finished.
std::optional<SummaryHead> read_finished_run(const fs::path& summary);
/// The text of a run's `summary`, with another score.
std::string with_evaluation(const fs::path& summary, const tasks::Evaluation& evaluation);

/// No line of metrics.jsonl is longer.
inline constexpr std::int64_t kLongestMetricsLine = 1 << 20;

}  // namespace dstrain::monitor
