#include "plan/forecast_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/units.h"
#include "plan/output.h"

namespace dstrain::plan {
namespace {

using config::Node;
using Compressed = Forecast::Compressed;
using Phase = Forecast::Phase;

/// Less than this is within the prediction's error, and not worth a change of optimizer.
constexpr double kWorthwhile = 1.1;

double mean_bytes(const Phase& phase) { return phase.bytes / static_cast<double>(phase.steps); }
double mean_ms(const Phase& phase) { return phase.ms / static_cast<double>(phase.steps); }
double speed_up(const Forecast& forecast, const Phase& phase) {
  return mean_ms(forecast.uncompressed) / mean_ms(phase);
}
double samples_per_s(const Forecast::Scale& scale) {
  return 1000 * static_cast<double>(scale.batch) / scale.step_ms;
}

bool pays(const Forecast& forecast, const Compressed& run) {
  return run.fits && speed_up(forecast, run.whole_run) >= kWorthwhile;
}

std::string verdict(const Forecast& forecast) {
  if (forecast.compressed.empty()) return "To learn whether a compressed optimizer would pay, give --ranks.";
  if (!forecast.network)
    return "To learn whether compression pays, give the links' speed, as in --link-speed 10Gbit.";
  const Compressed& run = forecast.compressed.front();
  if (!run.fits)
    return "Compression cannot pay: it needs stage 0 and more memory than that, which does not fit.";
  const std::string gain = fmt::format("with {} the whole run is predicted to go {:.2f} times as fast",
                                       run.optimizer, speed_up(forecast, run.whole_run));
  if (!pays(forecast, run)) {
    return fmt::format("Compression will not pay: {}{}.", gain,
                       run.phases.size() == 1 ? ", since it ends before anything is compressed" : "");
  }
  if (run.is_configured) return fmt::format("Compression will pay: {}.", gain);
  if (!forecast.has_compressed_twin)
    return fmt::format("Compression would pay, but only Adam and LAMB have it: {}.", gain);
  return fmt::format("Compression will pay: {}:\n  {}", gain, flags_of(run.overrides));
}

std::string scaling_table(const Forecast& forecast, const Network& network) {
  Table rows = {{"  ranks", "batch", "sent a step", "ms a step", "samples/s", "efficiency"}};
  for (const Forecast::Scale& scale : forecast.scales) {
    rows.push_back({(scale.ranks == forecast.given.ranks ? "* " : "  ") + format_count(scale.ranks),
                    format_count(scale.batch), format_bytes(scale.bytes),
                    fmt::format("{:.1f}", scale.step_ms), fmt::format("{:.1f}", samples_per_s(scale)),
                    fmt::format("{:.1f}%", 100 * forecast.compute_ms / scale.step_ms)});
  }
  return fmt::format("\nA prediction, for links of {:.6g} Gbit/s and {:.1f} ms of computing a step ({}):\n{}",
                     8e-9 * network.bytes_per_s, forecast.compute_ms,
                     forecast.is_measured ? "measured" : "an estimate from FLOPs", align(rows));
}

std::string compression_table(const Forecast& forecast) {
  Table rows = {{"  optimizer", "steps", "sent a step", "sent in all", "predicted ms a step", "speed-up"}};
  const auto add = [&](const std::string& name, const Phase& phase) {
    rows.push_back({name, format_count(phase.steps), format_bytes(std::llround(mean_bytes(phase))),
                    format_bytes(std::llround(std::min(phase.bytes, 0x1p62))),
                    fmt::format("{:.1f}", mean_ms(phase)), fmt::format("{:.2f}", speed_up(forecast, phase))});
  };
  add(forecast.compressed.front().is_configured ? "  uncompressed" : "* uncompressed", forecast.uncompressed);
  for (const Compressed& run : forecast.compressed) {
    add((run.is_configured ? "* " : "  ") + run.optimizer + (run.fits ? "" : " (does not fit)"),
        run.whole_run);
    for (const Phase& phase : run.phases) add("    " + phase.name, phase);
  }
  if (!forecast.network) {
    for (std::vector<std::string>& row : rows) row.resize(row.size() - 2);
  }
  return fmt::format("\nThe compressed optimizers on {} ranks, at stage 0:\n{}",
                     format_count(forecast.given.ranks), align(rows));
}

template <class Items, class Describe>
Node list_of_each(const Items& items, const Describe& describe) {
  Node list{.kind = Node::Kind::kList};
  for (const auto& item : items) list.children.push_back(describe(item));
  return list;
}

Node node_of(const Forecast& forecast, const Forecast::Scale& scale) {
  Node node = Node::object();
  node.add_path("ranks", Node::of_whole(scale.ranks));
  node.add_path("batch", Node::of_whole(scale.batch));
  node.add_path("comm_bytes", Node::of_whole(scale.bytes));
  node.add_path("step_ms", Node::of_real(scale.step_ms));
  node.add_path("samples_per_s", Node::of_real(samples_per_s(scale)));
  node.add_path("efficiency", Node::of_real(forecast.compute_ms / scale.step_ms));
  return node;
}

Node node_of(const Forecast& forecast, const Phase& phase) {
  Node node = Node::object();
  node.add_path("name", Node::of_text(phase.name));
  node.add_path("steps", Node::of_whole(phase.steps));
  node.add_path("comm_bytes", Node::of_real(mean_bytes(phase)));
  node.add_path("total_comm_bytes", Node::of_real(phase.bytes));
  if (!forecast.network) return node;
  node.add_path("predicted_step_ms", Node::of_real(mean_ms(phase)));
  node.add_path("predicted_speed_up", Node::of_real(speed_up(forecast, phase)));
  return node;
}

Node node_of(const Forecast& forecast, const Compressed& run) {
  Node node = Node::object();
  node.add_path("optimizer", Node::of_text(run.optimizer));
  node.add_path("configured", Node::of_flag(run.is_configured));
  node.add_path("fits", Node::of_flag(run.fits));
  node.add_path("pays", forecast.network ? Node::of_flag(pays(forecast, run)) : Node());
  node.add_path("set", list_of(run.overrides));
  node.add_path("comm_bytes", Node::of_whole(run.sign_bytes));
  node.add_path("phases",
                list_of_each(run.phases, [&](const Phase& phase) { return node_of(forecast, phase); }));
  node.add_path("whole_run", node_of(forecast, run.whole_run));
  return node;
}

Node prediction_of(const Forecast& forecast) {
  if (!forecast.network) return {};
  Node node = node_of(forecast, forecast.given);
  node.add_path("link_bytes_per_s", Node::of_real(forecast.network->bytes_per_s));
  node.add_path("compute_ms", Node::of_real(forecast.compute_ms));
  node.add_path("compute", Node::of_text(forecast.is_measured ? "measured" : "estimated"));
  node.add_path("scaling", list_of_each(forecast.scales, [&](const Forecast::Scale& scale) {
                  return node_of(forecast, scale);
                }));
  return node;
}

Node compression_of(const Forecast& forecast) {
  if (forecast.compressed.empty()) return {};
  Node node = Node::object();
  node.add_path("answer", Node::of_text(verdict(forecast)));
  node.add_path("uncompressed", node_of(forecast, forecast.uncompressed));
  node.add_path("optimizers", list_of_each(forecast.compressed,
                                           [&](const Compressed& run) { return node_of(forecast, run); }));
  return node;
}

}  // namespace

std::string describe_forecast(const Forecast& forecast) {
  const bool compresses = !forecast.compressed.empty() && forecast.compressed.front().is_configured;
  if (!forecast.network && !compresses) return "";
  std::string text = forecast.network ? scaling_table(forecast, *forecast.network) : "";
  if (!forecast.compressed.empty()) text += compression_table(forecast);
  for (const std::string& assumption : forecast.assumptions)
    text += fmt::format("Assumed: {}.\n", assumption);
  return fmt::format("{}\n{}\n", text, verdict(forecast));
}

void add_forecast(const Forecast& forecast, Node& root) {
  root.add_path("prediction", prediction_of(forecast));
  root.add_path("compression", compression_of(forecast));
}

}  // namespace dstrain::plan
