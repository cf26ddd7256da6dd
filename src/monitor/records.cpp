#include "monitor/records.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "checkpoint/checksum.h"

namespace dstrain::monitor {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kStatuses = {"complete", "diverged", "stopped", "interrupted"};
constexpr std::int64_t kLargestSummary = 1 << 20;
/// A diagnosis quotes the names of samples, which are as long as the data makes them.
constexpr std::size_t kLongestDiagnosis = 1 << 16;

/// The double with the float's shortest decimal form: 3e-05 rather than 2.9999999242136255e-05.
double shortest(float value) { return std::strtod(fmt::format("{}", value).c_str(), nullptr); }

double to_microsecond(double ms) { return std::round(ms * 1000) / 1000; }

Json as_object(const tasks::Evaluation& evaluation) {
  Json object = {{"count", evaluation.count}};
  for (const auto& [name, score] : evaluation.scores) object[name] = score;
  return object;
}

Json as_object(const Best& best) {
  return {{"step", best.step}, {"metric", best.metric}, {"eval", as_object(best.eval)}};
}

/// The parsed file, or no object if it is missing, too large or not JSON.
nlohmann::json read_summary(const fs::path& summary) {
  std::error_code absent;
  const bool is_small =
      fs::is_regular_file(summary, absent) && std::cmp_less_equal(fs::file_size(summary), kLargestSummary);
  return is_small ? parse_json(read_file(summary, kLargestSummary)) : nlohmann::json();
}

}  // namespace

std::string to_json(const StepRecord& record) {
  Json object{{"step", record.step},
              {"loss", shortest(record.loss)},
              {"grad_norm", shortest(record.grad_norm)},
              {"lr", shortest(record.lr)},
              {"loss_scale", record.loss_scale},
              {"skipped", record.skipped},
              {"samples", record.samples},
              {"tokens", record.tokens},
              {"step_ms", to_microsecond(record.step_ms)},
              {"comm_bytes", record.comm_bytes}};
  if (record.breakdown) {
    object["forward_ms"] = to_microsecond(record.breakdown->forward_ms);
    object["backward_ms"] = to_microsecond(record.breakdown->backward_ms);
    object["reduce_ms"] = to_microsecond(record.breakdown->reduce_ms);
    object["update_ms"] = to_microsecond(record.breakdown->update_ms);
  }
  if (!record.skipping_workers.empty()) object["skipping_workers"] = record.skipping_workers;
  if (!record.sample_numbers.empty()) object["sample_numbers"] = record.sample_numbers;
  if (record.routing) {
    object["aux_loss"] = shortest(record.routing->aux_loss);
    object["dropped_fraction"] = shortest(record.routing->dropped_fraction);
    for (const std::vector<float>& layer : record.routing->expert_load) {
      Json& shares = object["expert_load"].emplace_back();
      for (const float share : layer) shares.push_back(std::round(share * 1e5) / 1e5);
    }
  }
  if (std::string line = object.dump(); std::ssize(line) < kLongestMetricsLine) return line;
  for (const char* list : {"sample_numbers", "expert_load"}) object.erase(list);
  return object.dump();
}

std::string to_json(const tasks::Evaluation& evaluation) { return as_object(evaluation).dump(); }

std::string to_json(std::int64_t step, const tasks::Evaluation& evaluation) {
  return Json{{"step", step}, {"eval", as_object(evaluation)}}.dump();
}

std::string to_json(const Best& best) { return as_object(best).dump(); }

// It is parsed again once it is known to be shallow, to keep the scores in their order.
std::optional<Best> parse_best(std::string_view json) {
  if (!parse_json(json).is_object()) return std::nullopt;
  try {
    const Json object = Json::parse(json);
    Best best{object.at("step"), object.at("metric"), {.count = object.at("eval").at("count")}};
    for (const auto& [name, score] : object.at("eval").items()) {
      if (name != "count") best.eval.scores.emplace_back(name, score.get<double>());
    }
    return best;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

std::string to_json(const Summary& summary) {
  Json object = {{"status", kStatuses.at(static_cast<std::size_t>(summary.status))},
                 {"steps", summary.steps},
                 {"skipped_steps", summary.skipped_steps},
                 {"device", summary.device},
                 {"device_name", summary.device_name},
                 {"ranks", summary.ranks},
                 {"parameters", summary.parameters},
                 {"frozen_parameters", summary.frozen_parameters},
                 {"data_fingerprint", fingerprint_text(summary.data_fingerprint)},
                 {"samples_per_s", summary.samples_per_s},
                 {"tokens_per_s", summary.tokens_per_s},
                 {"first_step_s", summary.first_step_s},
                 {"save_stall_s", summary.save_stall_s},
                 {"peak_device_bytes", summary.peak_device_bytes},
                 {"peak_host_bytes", summary.peak_host_bytes}};
  if (summary.eval) object["eval"] = as_object(*summary.eval);
  if (summary.best) object["best"] = as_object(*summary.best);
  if (summary.spent_patience > 0) {
    object["stopped_early"] = true;
    object["patience"] = summary.spent_patience;
  }
  if (summary.status == Summary::Status::kDiverged)
    object["diagnosis"] = summary.diagnosis.substr(0, kLongestDiagnosis);
  return object.dump(2, ' ', false, Json::error_handler_t::replace);
}

std::string fingerprint_text(std::uint64_t fingerprint) { return checkpoint::format_hash(fingerprint); }

std::optional<SummaryHead> read_summary_head(const fs::path& summary) {
  nlohmann::json object = read_summary(summary);
  if (!object.is_object() || !object["data_fingerprint"].is_string() || !object["steps"].is_number_integer())
    return std::nullopt;
  const auto* status =
      std::ranges::find_if(kStatuses, [&](const char* name) { return object["status"] == name; });
  if (status == kStatuses.end()) return std::nullopt;
  return SummaryHead{static_cast<Summary::Status>(status - kStatuses.begin()), object["steps"],
                     object["data_fingerprint"], object["eval"].contains("f1"),
                     object["patience"].is_number_integer() ? object["patience"].get<std::int64_t>() : 0};
}

std::optional<SummaryHead> read_finished_run(const fs::path& summary) {
  std::optional<SummaryHead> head = read_summary_head(summary);
  return head && head->status == Summary::Status::kComplete ? head : std::nullopt;
}

std::string with_evaluation(const fs::path& summary, const tasks::Evaluation& evaluation) {
  Json object =
      Json::parse(read_summary(summary).is_object() ? read_text_file(summary, kMaxJsonBytes) : "{}");
  object["eval"] = as_object(evaluation);
  return object.dump(2);
}

}  // namespace dstrain::monitor
