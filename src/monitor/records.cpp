#include "monitor/records.h"

#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace dstrain::monitor {
namespace {

using Json = nlohmann::ordered_json;

/// The double with the float's shortest decimal form: 3e-05 rather than 2.9999999242136255e-05.
double tidy(float value) { return std::strtod(fmt::format("{}", value).c_str(), nullptr); }

double to_microsecond(double ms) { return std::round(ms * 1000) / 1000; }

Json as_object(const tasks::Evaluation& evaluation) {
  Json object = {{"count", evaluation.count}};
  for (const auto& [name, score] : evaluation.scores) object[name] = score;
  return object;
}

}  // namespace

std::string to_json(const StepRecord& record) {
  Json object{{"step", record.step},
              {"loss", tidy(record.loss)},
              {"grad_norm", tidy(record.grad_norm)},
              {"lr", tidy(record.lr)},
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
  if (!record.sample_numbers.empty()) object["sample_numbers"] = record.sample_numbers;
  if (record.routing) {
    object["aux_loss"] = tidy(record.routing->aux_loss);
    object["dropped_fraction"] = tidy(record.routing->dropped_fraction);
    for (const std::vector<float>& layer : record.routing->expert_load) {
      Json& shares = object["expert_load"].emplace_back();
      for (const float share : layer) shares.push_back(std::round(share * 1e5) / 1e5);
    }
  }
  return object.dump();
}

std::string to_json(const tasks::Evaluation& evaluation) { return as_object(evaluation).dump(); }

std::string to_json(std::int64_t step, const tasks::Evaluation& evaluation) {
  return Json{{"step", step}, {"eval", as_object(evaluation)}}.dump();
}

std::string to_json(const Summary& summary) {
  constexpr std::array kStatuses = {"complete", "diverged", "stopped", "interrupted"};
  Json object = {{"status", kStatuses.at(static_cast<std::size_t>(summary.status))},
                 {"steps", summary.steps},
                 {"skipped_steps", summary.skipped_steps},
                 {"device", summary.device},
                 {"device_name", summary.device_name},
                 {"ranks", summary.ranks},
                 {"parameters", summary.parameters},
                 {"data_fingerprint", fingerprint_text(summary.data_fingerprint)},
                 {"samples_per_s", summary.samples_per_s},
                 {"tokens_per_s", summary.tokens_per_s},
                 {"first_step_s", summary.first_step_s},
                 {"save_stall_s", summary.save_stall_s},
                 {"peak_device_bytes", summary.peak_device_bytes},
                 {"peak_host_bytes", summary.peak_host_bytes}};
  if (summary.eval) object["eval"] = as_object(*summary.eval);
  if (summary.status == Summary::Status::kDiverged) object["diagnosis"] = summary.diagnosis;
  return object.dump(2, ' ', false, Json::error_handler_t::replace);
}

std::string fingerprint_text(std::uint64_t fingerprint) { return fmt::format("{:016x}", fingerprint); }

namespace {

/// Empty if there is none.
Json read_summary(const fs::path& summary) {
  if (!fs::exists(summary)) return Json::object();
  Json object = Json::parse(read_file(summary, 1 << 20), nullptr, /*allow_exceptions=*/false);
  if (!object.contains("status") || !object.value("data_fingerprint", Json()).is_string() ||
      !object.value("steps", Json()).is_number_integer()) {
    throw InputError(
        "{} is not a run's summary. Choose another train.output_dir, or --set train.resume=overwrite",
        summary.string());
  }
  return object;
}

}  // namespace

std::optional<FinishedRun> read_finished_run(const fs::path& summary) {
  const Json object = read_summary(summary);
  if (object.empty() || object["status"] != "complete") return std::nullopt;
  return FinishedRun{object["steps"].get<std::int64_t>(), object["data_fingerprint"].get<std::string>()};
}

std::optional<std::int64_t> read_saved_step(const fs::path& summary) {
  const Json object = read_summary(summary);
  if (object.empty() || (object["status"] != "stopped" && object["status"] != "interrupted"))
    return std::nullopt;
  return object["steps"].get<std::int64_t>();
}

std::optional<MetricsLine> identify_metrics_line(std::string_view line) {
  const Json object = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!object.contains("step") || !object["step"].is_number_integer()) return std::nullopt;
  return MetricsLine{object["step"].get<std::int64_t>(), object.contains("eval")};
}

}  // namespace dstrain::monitor
