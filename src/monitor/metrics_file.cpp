#include "monitor/metrics_file.h"

#include <cmath>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/units.h"

namespace dstrain::monitor {
namespace {

using Json = nlohmann::ordered_json;

double number(const Json& value) {
  return value.is_number() ? value.get<double>() : std::numeric_limits<double>::quiet_NaN();
}

const Json& member(const Json& object, const char* key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

double number(const Json& object, const char* key) { return number(member(object, key)); }
float single(const Json& object, const char* key) { return static_cast<float>(number(object, key)); }

std::int64_t count(const Json& object, const char* key) {
  const double value = number(object, key);
  return value >= 0 && value < 0x1p62 ? static_cast<std::int64_t>(value) : 0;
}

models::Routing routing_of(const Json& line) {
  models::Routing routing{single(line, "aux_loss"), single(line, "dropped_fraction")};
  for (const Json& layer : member(line, "expert_load")) {
    std::vector<float>& shares = routing.expert_load.emplace_back();
    for (const Json& share : layer) shares.push_back(static_cast<float>(number(share)));
  }
  return routing;
}

StepRecord step_of(const Json& line) {
  StepRecord record{.step = count(line, "step"),
                    .loss = single(line, "loss"),
                    .grad_norm = single(line, "grad_norm"),
                    .lr = single(line, "lr"),
                    .loss_scale = single(line, "loss_scale"),
                    .skipped = member(line, "skipped") == true,
                    .samples = count(line, "samples"),
                    .tokens = count(line, "tokens"),
                    .step_ms = number(line, "step_ms"),
                    .comm_bytes = count(line, "comm_bytes")};
  if (line.contains("aux_loss")) record.routing = routing_of(line);
  if (line.contains("forward_ms")) {
    record.breakdown = {number(line, "forward_ms"), number(line, "backward_ms"), number(line, "reduce_ms"),
                        number(line, "update_ms")};
  }
  return record;
}

tasks::Evaluation evaluation_of(const Json& object) {
  tasks::Evaluation evaluation{.count = count(object, "count")};
  for (const auto& [name, score] : object.items()) {
    if (name != "count") evaluation.scores.emplace_back(name, number(score));
  }
  return evaluation;
}

class Reader {
 public:
  explicit Reader(const MetricsVisitor& visitor) : visitor_(&visitor) {}

  /// Whether the line was of use, or blank.
  bool take(std::string_view text) {
    if (text.find_first_not_of(" \t\r") == std::string_view::npos) return true;
    // Values are copied recursively. The filter slows the parser down, and a short line cannot be deep.
    const auto is_shallow = [](int depth, Json::parse_event_t, const Json&) { return depth < 8; };
    const bool may_be_deep = text.size() > 1024;
    const Json line = Json::parse(text, may_be_deep ? Json::parser_callback_t(is_shallow) : nullptr,
                                  /*allow_exceptions=*/false);
    const std::int64_t step = count(line, "step");
    const Json& evaluation = member(line, "eval");
    std::int64_t& last = evaluation.is_object() ? last_evaluated_ : last_step_;
    if (step <= last) return false;
    last = step;
    evaluation.is_object() ? visitor_->on_evaluation(step, evaluation_of(evaluation))
                           : visitor_->on_step(step_of(line));
    return true;
  }

 private:
  const MetricsVisitor* visitor_;
  std::int64_t last_step_ = 0;
  std::int64_t last_evaluated_ = 0;
};

}  // namespace

MetricsDamage read_metrics(const fs::path& path, const MetricsVisitor& visitor) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError("cannot open {}: {}", path.string(), last_system_error());
  Reader reader(visitor);
  MetricsDamage damage;
  std::string buffer(kLongestMetricsLine + 1, '\0');
  std::int64_t line = 1;
  for (; file.getline(buffer.data(), std::ssize(buffer)); ++line) {
    if (reader.take({buffer.data(), static_cast<std::size_t>(file.gcount() - (file.eof() ? 0 : 1))}))
      continue;
    if (file.eof()) {
      damage.torn = true;
    } else if (++damage.lines == 1) {
      damage.first_line = line;
    }
  }
  if (file.bad()) throw InputError("cannot read {}: {}", path.string(), last_system_error());
  if (!file.eof()) {
    throw InputError("{}:{}: the line is longer than the limit of {}, so it is no run's. Remove it",
                     path.string(), line, format_bytes(kLongestMetricsLine));
  }
  return damage;
}

}  // namespace dstrain::monitor
