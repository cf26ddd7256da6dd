// The report is built as JSON, and its tables are drawn from that, so that the two forms cannot disagree.

#include "plan/report.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/columns.h"
#include "base/units.h"
#include "monitor/cards.h"
#include "plan/advice.h"
#include "plan/comparison.h"
#include "plan/faster_stage.h"

namespace dstrain::plan {
namespace {

using config::Config;
using Json = nlohmann::ordered_json;

/// What `layout` needs, whether it fits, and the flags that turn `config` into it.
Json describe_layout(const Planner& planner, const Config& config, const Config& layout) {
  const Estimate needs = planner.estimate(layout);
  const Json breakdown = {
      {"weights", needs.weights},         {"gradients", needs.gradients}, {"optimizer", needs.optimizer},
      {"activations", needs.activations}, {"buffers", needs.buffers},     {"workspaces", needs.workspaces},
      {"offloaded", needs.offloaded},     {"staging", needs.staging},     {"process", needs.process}};
  Json json = {{"name", name_of(layout)},
               {"stage", layout.zero.stage},
               {"mics_shard_size", layout.zero.group_size},
               {"offload_optimizer", name_of(layout.zero.optimizer.device)},
               {"offload_param", name_of(layout.zero.parameters.device)},
               {"recomputes", layout.recomputes},
               {"micro_batch", layout.batch.micro},
               {"device_bytes", needs.device()},
               {"host_bytes", needs.host()},
               {"disk_bytes", needs.disk()},
               {"checkpoint_bytes", needs.checkpoint},
               {"output_bytes", needs.output},
               {"comm_bytes", simulate_step({layout, planner.workload()}, typical_exchange(layout)).bytes},
               {"breakdown", breakdown},
               {"fits", planner.knows_capacity() ? "yes" : "unknown"}};
  if (const Fit fit = planner.capacity().fit(needs); fit != Fit::kYes) {
    json["fits"] = fit == Fit::kNo ? "no" : "doubtful";
    if (const std::optional<Config> smaller = planner.with_fitting_batch(layout))
      json["fits_at_micro_batch"] = smaller->batch.micro;
  }
  json["set"] = overrides_between(config, layout);
  return json;
}

std::string conclusion(const Planner& planner, const Config& config, const std::optional<Config>& pick) {
  if (!planner.knows_capacity())
    return "To learn whether you need ZeRO, name the GPU, as in --gpu h100 or --device-memory 80GiB.";
  const Pool* pool = planner.capacity().tightest(planner.estimate(config));
  return answer(config, pick) + (pick || pool == nullptr ? "" : list_remedies(planner, config, *pool));
}

/// A faster stage for the config, or else for the `pick`, which is the lowest that fits and may be slower.
std::optional<FasterStage> faster_stage_for(const Planner& planner, const config::Settings& settings,
                                            const std::optional<Config>& pick, const Speeds& speeds) {
  std::optional<FasterStage> faster = faster_stage(planner, settings, settings.config(), speeds);
  return faster || !pick ? faster : faster_stage(planner, settings, *pick, speeds);
}

Json describe_faster(const FasterStage& faster) {
  return {{"stage", faster.stage},
          {"than_stage", faster.slower_stage},
          {"estimated_step_ms", faster.step_ms},
          {"estimated_saved_ms", faster.saved_ms},
          {"set", faster.overrides}};
}

Json describe_candidate(const Planner& planner, const config::Settings& settings,
                        const Candidate& candidate) {
  Json json = describe_layout(planner, settings.config(), candidate.layout);
  json.update({{"name", full_name_of(candidate.layout)},
               {"same_result", keeps_result(candidate.layout)},
               {"run_too_short", candidate.is_too_short},
               {"between_hosts_bytes", candidate.step.bytes_leaving_host},
               {"predicted_step_ms", 1000 * candidate.step.seconds},
               {"set", overrides_for(settings, candidate.layout)}});
  return json;
}

/// Null where the layouts cannot be compared.
Json describe_comparison(const Planner& planner, const config::Settings& settings, const Speeds& speeds) {
  const std::optional<Comparison> comparison = compare_layouts(planner, settings.config(), speeds);
  if (!comparison) return nullptr;
  const auto describe = [&](const std::optional<Candidate>& candidate) {
    return candidate ? describe_candidate(planner, settings, *candidate) : Json();
  };
  Json options;
  for (const Candidate& candidate : comparison->candidates) options.push_back(describe(candidate));
  return {{"hosts", kernels::divide_up(ranks_of(settings.config()), speeds.network.ranks_per_host)},
          {"answer", recommend(*comparison, settings)},
          {"best", describe(comparison->best)},
          {"best_with_same_result", describe(comparison->fastest_exact)},
          {"options", options}};
}

std::string fixed(const Json& number, int decimals) {
  return fmt::format("{:.{}f}", number.get<double>(), decimals);
}

std::string layouts_table(const Json& options, bool on_gpu) {
  constexpr std::ptrdiff_t kGpuColumn = 5;
  TextTable rows = {{"  GiB a rank", "weights", "gradients", "optimizer", "activations", "GPU", "host",
                     "disk", "sent a step", "fits"}};
  for (const Json& option : options) {
    std::vector<std::string>& row = rows.emplace_back();
    row.push_back((option.at("set").empty() ? "* " : "  ") + option.at("name").get<std::string>());
    const auto add = [&](const Json& bytes) {
      row.push_back(bytes == 0 ? "-" : fixed(bytes.get<double>() / (1U << 30U), 2));
    };
    for (const char* part : {"weights", "gradients", "optimizer", "activations"})
      add(option.at("breakdown").at(part));
    for (const char* total : {"device_bytes", "host_bytes", "disk_bytes", "comm_bytes"})
      add(option.at(total));
    row.push_back(option.at("fits").get<std::string>());
    if (const std::int64_t micro = option.value("fits_at_micro_batch", std::int64_t{0}); micro > 0)
      row.back() += fmt::format("; yes at {} {}",
                                micro == option.at("micro_batch") ? "eval_batch_size" : "micro-batch", micro);
  }
  if (!on_gpu) {
    for (std::vector<std::string>& row : rows) row.erase(row.begin() + kGpuColumn);
  }
  return align_columns(rows, "<" + std::string(rows.front().size() - 2, '>') + "<");
}

std::string scaling_table(const Json& prediction) {
  TextTable rows = {{"  ranks", "batch", "sent a step", "ms a step", "samples/s", "efficiency"}};
  for (const Json& step : prediction.at("scaling")) {
    rows.push_back(
        {(step.at("ranks") == prediction.at("ranks") ? "* " : "  ") + format_count(step.at("ranks")),
         format_count(step.at("batch")), format_bytes(step.at("comm_bytes")), fixed(step.at("step_ms"), 1),
         fixed(step.at("samples_per_s"), 1), fixed(100 * step.at("efficiency").get<double>(), 1) + "%"});
  }
  return fmt::format("\nA prediction, for links of {:.6g} Gbit/s and {} ms of computing a step ({}):\n{}",
                     8e-9 * prediction.at("link_bytes_per_s").get<double>(),
                     fixed(prediction.at("compute_ms"), 1),
                     prediction.at("compute") == "measured" ? "measured" : "an estimate from FLOPs",
                     align_columns(rows, "<>"));
}

std::string compression_table(const Json& compression, const Config& config) {
  TextTable rows = {
      {"  optimizer", "steps", "sent a step", "sent in all", "predicted ms a step", "speed-up"}};
  const auto add = [&](const std::string& name, const Json& phase) {
    const auto bytes = [&](const char* key) {
      return format_bytes(std::llround(std::min(phase.at(key).get<double>(), 0x1p62)));
    };
    rows.push_back({name, format_count(phase.at("steps")), bytes("comm_bytes"), bytes("total_comm_bytes")});
    if (phase.contains("predicted_step_ms"))
      rows.back().insert(rows.back().end(),
                         {fixed(phase.at("predicted_step_ms"), 1), fixed(phase.at("predicted_speed_up"), 2)});
  };
  add(config.compression ? "  uncompressed" : "* uncompressed", compression.at("uncompressed"));
  rows.front().resize(rows.back().size());
  for (const Json& run : compression.at("optimizers")) {
    add((run.at("configured").get<bool>() ? "* " : "  ") + run.at("optimizer").get<std::string>() +
            (run.at("fits").get<bool>() ? "" : " (does not fit)"),
        run.at("whole_run"));
    for (const Json& phase : run.at("phases")) add("    " + phase.at("name").get<std::string>(), phase);
  }
  return fmt::format("\nThe compressed optimizers on {} ranks, {}:\n{}", format_count(ranks_of(config)),
                     config.zero.group_size > 0 ? "under hybrid sharding" : "at stage 0",
                     align_columns(rows, "<>"));
}

std::string comparison_table(const Json& comparison, bool on_gpu) {
  const Json& options = comparison.at("options");
  const auto is_configured = [](const Json& option) { return option.at("set").empty(); };
  const double configured_ms = std::ranges::find_if(options, is_configured)->at("predicted_step_ms");
  TextTable rows = {{"  layout", "result", "micro-batch", "memory a rank", "leaves a host a step",
                     "predicted ms a step", "speed-up", "fits"}};
  for (const Json& option : options) {
    rows.push_back({(is_configured(option) ? "* " : "  ") + option.at("name").get<std::string>(),
                    option.at("same_result").get<bool>() ? "same" : "differs",
                    format_count(option.at("micro_batch")),
                    format_bytes(option.at(on_gpu ? "device_bytes" : "host_bytes")),
                    format_bytes(std::llround(option.at("between_hosts_bytes").get<double>())),
                    fixed(option.at("predicted_step_ms"), 1),
                    fixed(configured_ms / option.at("predicted_step_ms").get<double>(), 2),
                    option.at("fits").get<std::string>() +
                        (option.at("run_too_short").get<bool>() ? ", but the run is too short" : "")});
  }
  const std::int64_t hosts = comparison.at("hosts");
  return fmt::format("\nThe layouts on {}, as means over the run:\n{}",
                     hosts == 1 ? "one host" : format_count(hosts) + " hosts",
                     align_columns(rows, "<<>>>>><"));
}

std::string list_assumptions(const Json& assumptions) {
  std::string text;
  for (const Json& assumption : assumptions)
    text += fmt::format("Assumed: {}.\n", assumption.get<std::string>());
  return text;
}

/// Paragraphs, each after an empty line. Nothing, unless a link's speed is known or the optimizer is
/// compressed.
std::string forecast_text(const Json& predicted, const Config& config, bool on_gpu) {
  const Json& prediction = predicted.at("prediction");
  const Json& compression = predicted.at("compression");
  const Json& comparison = predicted.at("layouts");
  std::string text = prediction.is_null() ? "" : scaling_table(prediction);
  if (!compression.is_null() && (!prediction.is_null() || config.compression))
    text += compression_table(compression, config) + compression.at("answer").get<std::string>() + "\n";
  if (!comparison.is_null()) text += comparison_table(comparison, on_gpu);
  if (text.empty()) return text;
  text += list_assumptions(predicted.at("assumptions"));
  if (ranks_of(config) == 1) return text + "\nTo compare layouts and compressed optimizers, give --ranks.\n";
  return comparison.is_null() ? text
                              : fmt::format("{}\n{}\n", text, comparison.at("answer").get<std::string>());
}

/// `forecast`, with the comparison of "layouts" and all that the two assume.
Json predict(const Planner& planner, const config::Settings& settings, const Speeds& speeds) {
  Json predicted = forecast(planner, settings.config(), speeds);
  predicted["layouts"] = describe_comparison(planner, settings, speeds);
  if (predicted.at("prediction").is_null() && predicted.at("layouts").is_null()) return predicted;
  for (const std::string& assumption : assumptions_of_times(planner, settings.config(), speeds))
    predicted["assumptions"].push_back(assumption);
  return predicted;
}

}  // namespace

std::string report(const Planner& planner, const config::Settings& settings,
                   const std::vector<std::string>& assumptions, const Speeds& speeds, bool as_json) {
  const Config& config = settings.config();
  std::vector<Config> layouts = Planner::layouts(config);
  if (std::ranges::count(layouts, config) == 0) layouts.push_back(config);
  std::ranges::stable_sort(layouts, {}, &Config::recomputes);
  Json options;
  for (const Config& layout : layouts) options.push_back(describe_layout(planner, config, layout));
  const std::optional<Config> pick = planner.knows_capacity() ? planner.pick(config) : std::nullopt;
  const std::optional<FasterStage> faster = faster_stage_for(planner, settings, pick, speeds);
  const Json predicted = predict(planner, settings, speeds);
  const bool on_gpu = planner.workload().on_gpu();
  const std::int64_t parameters = planner.workload().model->parameter_count();

  if (as_json) {
    Json root = describe_layout(planner, config, config);
    root.erase("set");
    root.update({{"device", on_gpu ? "cuda" : "cpu"},
                 {"ranks", ranks_of(config)},
                 {"ranks_per_host", std::min(ranks_of(config), speeds.network.ranks_per_host)},
                 {"parameters", parameters},
                 {"assumptions", assumptions},
                 {"answer", conclusion(planner, config, pick)},
                 {"pick", pick ? describe_layout(planner, config, *pick) : Json()},
                 {"faster", faster ? describe_faster(*faster) : Json()},
                 {"options", options},
                 {"prediction", predicted.at("prediction")},
                 {"compression", predicted.at("compression")},
                 {"layouts", predicted.at("layouts")}});
    for (const Json& assumption : predicted.at("assumptions")) root["assumptions"].push_back(assumption);
    return root.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
  }
  const std::string devices =
      monitor::find_card(speeds.gpu_name) != nullptr ? "the " + speeds.gpu_name : "GPUs";
  std::string text = fmt::format(
      "{}, {} parameters in {}, on {}; batch {} = micro-batch {} x accumulation {} x ranks {}\n\n{}\n",
      config.model.name, format_count(parameters), dstrain::name_of(config.precision.parameters),
      on_gpu ? devices : "the CPU", config.batch.global, config.batch.micro, config.batch.accumulation,
      ranks_of(config), layouts_table(options, on_gpu));
  const Estimate needs = planner.estimate(config);
  for (const Pool& pool : planner.capacity().pools)
    text += fmt::format("As configured (*), {}.\n", describe_need(pool, needs));
  return fmt::format("{}As configured (*), {}.\n{}\n{}\n{}{}", text, describe_output(needs),
                     list_assumptions(assumptions), conclusion(planner, config, pick),
                     faster && predicted.at("layouts").is_null() ? faster->describe() + "\n" : "",
                     forecast_text(predicted, config, on_gpu));
}

}  // namespace dstrain::plan
