#include "plan/forecast.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <numbers>
#include <set>

#include "base/units.h"
#include "monitor/cards.h"
#include "optim/optimizer.h"
#include "plan/advice.h"

namespace dstrain::plan {
namespace {

using compress::Exchange;
using config::Config;
using ExchangeCounts = std::map<Exchange, double>;
using Json = nlohmann::ordered_json;
using Type = config::Optimizer::Type;

// Round figures, not measurements. A measured time keeps only their proportions.
constexpr const char* kUsualGpu = "NVIDIA H100 80GB HBM3";
constexpr double kShareOfPeak = 0.4;
constexpr double kCpuFlops = 50e9;
constexpr double kShareOfBandwidth = 0.6;
constexpr double kHostBytesPerSecond = 50e9;
constexpr double kCpuBytesPerSecond = 10e9;
/// The time of an update that exchanges signs, as a multiple of a plain one's.
constexpr double kCostOfSigns = 2;

/// The variance usually freezes one fifth of the way through a run.
constexpr std::int64_t kRunOverFreeze = 5;
constexpr std::int64_t kUsualFreeze = 2'000;

/// How many of the updates after `first`, up to `last`, make each exchange. Beyond a few million it is
/// taken from a sample, spread by the golden ratio so that it aliases with no interval.
ExchangeCounts count_exchanges(const Config& config, std::int64_t first, std::int64_t last) {
  constexpr std::int64_t kMostCounted = 4'000'000;
  const compress::ExchangeSchedule schedule(config);
  const std::int64_t counted = std::min(last - first, kMostCounted);
  const auto length = static_cast<double>(last - first);
  ExchangeCounts counts;
  for (std::int64_t i = 0; i < counted; ++i) {
    const double turns = static_cast<double>(i) * std::numbers::phi;
    const auto offset =
        counted == last - first ? i : static_cast<std::int64_t>((turns - std::floor(turns)) * length);
    const std::int64_t update = first + 1 + offset;
    counts[schedule.exchange(update, /*ends_run=*/update == config.train.steps)] +=
        length / static_cast<double>(counted);
  }
  return counts;
}

/// The time of an update, in which masters and moments are read and written, the gradient read and the
/// weights written.
double update_seconds(const PlannedJob& job, double device_bytes_per_s) {
  const std::int64_t arrays = 1 + optim::Optimizer(job.config.optimizer).moment_count();
  double seconds = 0;
  for (const zero::UnitSpec& unit : job.schedule.units) {
    if (!unit.set->trains()) continue;
    const zero::Policy& policy = unit.policy;
    const std::int64_t each =
        2 * arrays * bytes_of(DType::kFloat32) + bytes_of(policy.reduced_type) + bytes_of(policy.weight_type);
    const bool is_on_host = job.workload.on_gpu() && policy.offloads();
    seconds +=
        static_cast<double>(unit.shard_size * each) / (is_on_host ? kHostBytesPerSecond : device_bytes_per_s);
  }
  return seconds;
}

std::int64_t freeze_step_of(const Config& config) {
  if (config.compression) return config.compression->freeze_step;
  const std::int64_t steps = config.train.steps;
  return std::max(config.schedule.warmup_steps,
                  steps > 0 ? kernels::divide_up(steps, kRunOverFreeze) : kUsualFreeze);
}

class Forecaster {
 public:
  Forecaster(const Planner& planner, const Config& config, const Speeds& speeds)
      : planner_(planner), config_(config), speeds_(speeds) {
    if (job_.workload.on_gpu()) {
      const DType dtype = config.precision.parameters;
      const std::string gpu = monitor::peak_flops(speeds.gpu_name, dtype) ? speeds.gpu_name : kUsualGpu;
      flops_ = kShareOfPeak * monitor::peak_flops(gpu, dtype).value_or(0);
      memory_bytes_per_s_ = kShareOfBandwidth * 1e9 * monitor::find_card(gpu)->memory_gb_per_s;
      basis_ =
          fmt::format("{:.0f}% of the {} peak of the {}", 100 * kShareOfPeak, dstrain::name_of(dtype), gpu);
    }
    if (speeds.compute_ms) calibration_ = *speeds.compute_ms / computing_ms();
  }

  /// The config's step on its own ranks and on others. Null without the links' speed.
  [[nodiscard]] Json prediction() const {
    if (!network_.knows_link()) return nullptr;
    constexpr std::int64_t kFewest = 8;
    constexpr std::int64_t kMost = 1024;
    std::set counts = {ranks_of(config_)};
    for (std::int64_t ranks = kFewest; ranks <= kMost; ranks *= 2)
      counts.insert(kernels::round_up(
          ranks, config_.diloco ? job_.mesh.worker().size() : comm::Mesh::fewest_ranks(config_)));
    Json json = step_on(ranks_of(config_));
    json["link_bytes_per_s"] = network_.bytes_per_s;
    json["compute_ms"] = computing_ms();
    json["compute"] = speeds_.compute_ms ? "measured" : "estimated";
    for (const std::int64_t ranks : counts) json["scaling"].push_back(step_on(ranks));
    return json;
  }

  [[nodiscard]] StepCost step_of(const Config& layout) const {
    const PlannedJob job(layout, job_.workload);
    return simulate_step(job, typical_exchange(layout), times(job), network_);
  }

  [[nodiscard]] StepCost mean_step_of(const Config& layout) const {
    if (!layout.compression) return step_of(layout);
    const PlannedJob job(layout, job_.workload);
    StepCost mean;
    for (const auto& [exchange, count] : count_exchanges(layout, 0, steps_))
      mean.add(simulate_step(job, exchange, times(job), network_), count / static_cast<double>(steps_));
    return mean;
  }

  /// The run under each compressed optimizer, the config's own or the nearest to it first. Null for one rank.
  [[nodiscard]] Json compression() const {
    if (ranks_of(config_) == 1) return nullptr;
    const Type own = compressed_form_of(config_.optimizer.type).value_or(Type::kOneBitAdam);
    std::array types = {Type::kOneBitAdam, Type::kZeroOneAdam, Type::kOneBitLamb};
    std::ranges::stable_partition(types, [&](Type type) { return type == own; });
    Json runs;
    for (const Type type : types) runs.push_back(run_under(type));
    return {{"answer", verdict(runs.front())},
            {"uncompressed", phase("whole run", job_, {{Exchange::kWarmUp, steps_}})},
            {"optimizers", runs}};
  }

  [[nodiscard]] std::vector<std::string> assumptions_of_run() const {
    if (config_.train.steps > 0 || ranks_of(config_) == 1 || !(network_.knows_link() || config_.compression))
      return {};
    return {fmt::format("the run has {} steps, since its length waits for the data", format_count(steps_))};
  }

  [[nodiscard]] std::vector<std::string> assumptions_of_times() const {
    std::vector<std::string> all;
    if (!speeds_.compute_ms)
      all.push_back(fmt::format("the model's FLOPs run at {}; --compute-ms gives a measured time", basis_));
    if (network_.ranks_per_host > 1) {
      all.push_back(
          network_.knows_inside()
              ? fmt::format("inside a host, a rank sends {:.6g} GB/s; --intra-host-speed changes that",
                            1e-9 * network_.inside_bytes_per_s)
              : "messages inside a host take no time; --gpu or --intra-host-speed gives their speed");
    }
    if (network_.knows_link()) {
      all.push_back(
          fmt::format("a host has one link, {:.0f}% of which carries data, a hop takes {:.0f} microseconds, "
                      "and all ranks are equally fast",
                      100 * Network::kPayloadShare, 1e6 * Network::kHopSeconds));
    }
    return all;
  }

 private:
  /// Estimates a layout's computing times, from its FLOPs and the bytes that its update moves.
  [[nodiscard]] ComputeTimes times(const PlannedJob& job) const {
    const auto samples = static_cast<double>(job.config.batch.micro);
    const nn::Extent batch{samples * sample_.tokens, samples * sample_.labels,
                           samples * sample_.pairs_of_tokens};
    const double update = calibration_ * update_seconds(job, memory_bytes_per_s_);
    ComputeTimes result{.update = update, .update_with_signs = kCostOfSigns * update};
    for (const nn::Flops& block : job.workload.model->flops(batch))
      result.blocks.push_back(
          {calibration_ * block.forward / flops_, calibration_ * block.backward / flops_});
    return result;
  }

  [[nodiscard]] double computing_ms() const {
    return 1000 *
           simulate_step(job_, Exchange::kWarmUp, times(job_), {.ranks_per_host = ranks_of(config_)}).seconds;
  }

  // A shard's update shrinks as ranks are added, but the time is held, so that efficiency is the network's.
  [[nodiscard]] Json step_on(std::int64_t ranks) const {
    Config wider = config_;
    wider.batch.global = ranks * wider.batch.micro * wider.batch.accumulation;
    if (wider.diloco) wider.diloco->workers = ranks / job_.mesh.worker().size();
    const Exchange exchange = ranks > 1 ? typical_exchange(wider) : Exchange::kWarmUp;
    const StepCost step = simulate_step({wider, job_.workload}, exchange, times(job_), network_);
    return {{"ranks", ranks},
            {"batch", wider.batch.global},
            {"comm_bytes", step.bytes},
            {"step_ms", 1000 * step.seconds},
            {"samples_per_s", static_cast<double>(wider.batch.global) / step.seconds},
            {"efficiency", computing_ms() / 1000 / step.seconds}};
  }

  /// The means and sums of some steps of a run, none of them skipped.
  [[nodiscard]] Json phase(const char* name, const PlannedJob& job, const ExchangeCounts& counts) const {
    double steps = 0;
    double bytes = 0;
    double seconds = 0;
    for (const auto& [exchange, count] : counts) {
      const StepCost step = simulate_step(job, exchange, times(job), network_);
      steps += count;
      bytes += count * static_cast<double>(step.bytes);
      seconds += count * step.seconds;
    }
    steps = std::round(steps);
    Json json = {{"name", name},
                 {"steps", std::llround(steps)},
                 {"comm_bytes", bytes / steps},
                 {"total_comm_bytes", bytes}};
    if (!network_.knows_link()) return json;
    json["predicted_step_ms"] = 1000 * seconds / steps;
    json["predicted_speed_up"] =
        steps * simulate_step(job_, Exchange::kWarmUp, times(job_), network_).seconds / seconds;
    return json;
  }

  [[nodiscard]] Json run_under(Type type) const {
    const Config config = with_compression(config_, type);
    const PlannedJob job(config, job_.workload);
    Json phases;
    ExchangeCounts all;
    const auto add = [&](const char* name, const ExchangeCounts& counts) {
      if (!counts.empty()) phases.push_back(phase(name, job, counts));
      for (const auto& [exchange, count] : counts) all[exchange] += count;
    };
    const std::int64_t freeze = std::min(freeze_, steps_);
    ExchangeCounts early = count_exchanges(config, 0, freeze);
    add("warm-up", {{Exchange::kWarmUp, early[Exchange::kWarmUp]}});
    early.erase(Exchange::kWarmUp);
    add("until the freeze", early);
    add("after the freeze", count_exchanges(config, freeze, steps_));
    const Json whole_run = phase("whole run", job, all);
    const bool fits = planner_.capacity().fit(planner_.estimate(config)) != Fit::kNo;
    return {{"optimizer", name_of(type)},
            {"configured", config == config_},
            {"fits", fits},
            {"pays", network_.knows_link()
                         ? Json(fits && whole_run.at("predicted_speed_up").get<double>() >= kWorthwhile)
                         : Json()},
            {"set", overrides_between(config_, config)},
            {"comm_bytes", simulate_step(job, Exchange::kGradientSigns).bytes},
            {"phases", phases},
            {"whole_run", whole_run}};
  }

  [[nodiscard]] std::string verdict(const Json& run) const {
    if (!network_.knows_link())
      return "To learn whether compression pays, give the links' speed, as in --link-speed 10Gbit.";
    if (!run.at("fits").get<bool>())
      return config_.zero.group_size > 0
                 ? "Compression cannot pay at this stage, where it does not fit."
                 : "Compression cannot pay without hybrid sharding, since it does not fit at stage 0.";
    const std::string gain = fmt::format("with {} the whole run is predicted to go {:.2f} times as fast",
                                         run.at("optimizer").get<std::string>(),
                                         run.at("whole_run").at("predicted_speed_up").get<double>());
    if (!run.at("pays").get<bool>())
      return fmt::format("Compression will not pay: {}{}.", gain,
                         run.at("phases").size() == 1 ? ", since it ends before anything is compressed" : "");
    if (config_.compression) return fmt::format("Compression will pay: {}.", gain);
    if (!compressed_form_of(config_.optimizer.type))
      return fmt::format("Compression would pay, but only Adam and LAMB have it: {}.", gain);
    return fmt::format("Compression will pay: {}:\n  {}", gain,
                       flags_of(run.at("set").get<std::vector<std::string>>()));
  }

  const Planner& planner_;
  const Config& config_;
  const Speeds& speeds_;
  const Network& network_ = speeds_.network;
  PlannedJob job_{config_, planner_.workload()};
  nn::Extent sample_ = job_.workload.mean_sample();
  std::int64_t freeze_ = freeze_step_of(config_);
  std::int64_t steps_ = config_.train.steps > 0 ? config_.train.steps : kRunOverFreeze* freeze_;
  double flops_ = kCpuFlops;
  double memory_bytes_per_s_ = kCpuBytesPerSecond;
  std::string basis_ = fmt::format("{:.0f} GFLOP/s a rank", kCpuFlops / 1e9);
  double calibration_ = 1;  ///< The measured time over the estimated one.
};

}  // namespace

std::optional<Type> compressed_form_of(Type type) {
  if (type == Type::kAdam || type == Type::kOneBitAdam) return Type::kOneBitAdam;
  if (type == Type::kLamb || type == Type::kOneBitLamb) return Type::kOneBitLamb;
  return type == Type::kZeroOneAdam ? std::optional(type) : std::nullopt;
}

Config with_compression(Config config, Type type) {
  if (type == config.optimizer.type) return config;
  config.compression = {.freeze_step = freeze_step_of(config)};
  config.optimizer.type = type;
  if (config.zero.group_size == 0) config.zero.stage = 0;
  config.zero.optimizer.device = config.zero.parameters.device = zero::Tier::kNone;
  return config;
}

Json forecast(const Planner& planner, const Config& config, const Speeds& speeds) {
  const Forecaster forecaster(planner, config, speeds);
  return {{"assumptions", forecaster.assumptions_of_run()},
          {"prediction", forecaster.prediction()},
          {"compression", forecaster.compression()}};
}

std::vector<StepCost> predict_steps(const Planner& planner, const Config& config, const Speeds& speeds,
                                    const std::vector<Config>& layouts) {
  const Forecaster forecaster(planner, config, speeds);
  std::vector<StepCost> steps(layouts.size());
  std::ranges::transform(layouts, steps.begin(),
                         [&](const Config& layout) { return forecaster.step_of(layout); });
  return steps;
}

StepCost predict_mean_step(const Planner& planner, const Config& config, const Speeds& speeds,
                           const Config& layout) {
  return Forecaster(planner, config, speeds).mean_step_of(layout);
}

std::vector<std::string> assumptions_of_times(const Planner& planner, const Config& config,
                                              const Speeds& speeds) {
  return Forecaster(planner, config, speeds).assumptions_of_times();
}

}  // namespace dstrain::plan
