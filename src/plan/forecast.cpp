#include "plan/forecast.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <set>

#include "base/units.h"
#include "monitor/peak_flops.h"
#include "optim/optimizer.h"
#include "plan/advice.h"
#include "plan/timeline.h"

namespace dstrain::plan {
namespace {

using compress::Exchange;
using config::Config;
using Type = config::Optimizer::Type;

// Round figures, not measurements. A measured time keeps only their proportions.
constexpr const char* kUsualGpu = "NVIDIA H100 80GB HBM3";
constexpr double kShareOfPeak = 0.4;
constexpr double kCpuFlops = 50e9;
constexpr double kGpuBytesPerSecond = 2e12;
constexpr double kHostBytesPerSecond = 50e9;
constexpr double kCpuBytesPerSecond = 10e9;
/// Sketching, packing, merging and following signs, beside a plain update.
constexpr double kCostOfSigns = 2;

/// The share of a run that usually comes before the freeze.
constexpr std::int64_t kRunsInAFreeze = 5;
constexpr std::int64_t kUsualFreeze = 2'000;

/// Gives a layout its computing times, from its FLOPs and the bytes that its update moves.
class Stopwatch {
 public:
  Stopwatch(const Anatomy& anatomy, const Speeds& speeds) : sample_(anatomy.workload.mean_sample()) {
    const DType dtype = anatomy.config.precision.parameters;
    if (anatomy.workload.on_gpu()) {
      const std::string gpu = monitor::peak_flops(speeds.gpu_name, dtype) ? speeds.gpu_name : kUsualGpu;
      flops_ = kShareOfPeak * monitor::peak_flops(gpu, dtype).value_or(0);
      basis_ =
          fmt::format("{:.0f}% of the {} peak of the {}", 100 * kShareOfPeak, dstrain::name_of(dtype), gpu);
    }
    if (speeds.compute_ms) slowness_ = *speeds.compute_ms / computing_ms(anatomy);
  }

  [[nodiscard]] const std::string& basis() const { return basis_; }

  [[nodiscard]] Pace pace(const Anatomy& anatomy) const {
    const auto samples = static_cast<double>(anatomy.config.batch.micro);
    const models::Extent batch{samples * sample_.tokens, samples * sample_.labels,
                               samples * sample_.pairs_of_tokens};
    const double update = slowness_ * update_seconds(anatomy);
    Pace pace{.update = update, .update_with_signs = kCostOfSigns * update};
    for (const models::Flops& block : models::count_flops(*anatomy.workload.model, batch))
      pace.blocks.push_back({slowness_ * block.forward / flops_, slowness_ * block.backward / flops_});
    return pace;
  }

  [[nodiscard]] double computing_ms(const Anatomy& anatomy) const {
    const Network one_host{.ranks_per_host = ranks_of(anatomy.config)};
    return 1000 * play_step(anatomy, Exchange::kWarmUp, pace(anatomy), one_host).seconds;
  }

 private:
  // Masters and moments are read and written, the gradient read and the weights written.
  static double update_seconds(const Anatomy& anatomy) {
    const std::int64_t arrays = 1 + optim::Optimizer(anatomy.config.optimizer).moment_count();
    double seconds = 0;
    for (const Unit& unit : anatomy.units) {
      if (!unit.trains) continue;
      const zero::Policy& policy = unit.policy;
      const std::int64_t each =
          2 * arrays * bytes_of(DType::kFloat32) + bytes_of(policy.reduced) + bytes_of(policy.weights);
      const double gpu_rate = policy.offloads() ? kHostBytesPerSecond : kGpuBytesPerSecond;
      seconds += static_cast<double>(unit.shard() * each) /
                 (anatomy.workload.on_gpu() ? gpu_rate : kCpuBytesPerSecond);
    }
    return seconds;
  }

  models::Extent sample_;
  double flops_ = kCpuFlops;
  std::string basis_ = fmt::format("{:.0f} GFLOP/s a rank", kCpuFlops / 1e9);
  double slowness_ = 1;
};

/// How many of the updates after `first`, up to `last`, make each exchange. Beyond a few million it is
/// taken from a sample, spread by the golden ratio so that no interval beats against it.
std::map<Exchange, double> count_exchanges(const Config& config, std::int64_t first, std::int64_t last) {
  constexpr std::int64_t kMostCounted = 4'000'000;
  const compress::Timetable timetable(config);
  const std::int64_t counted = std::min(last - first, kMostCounted);
  const auto length = static_cast<double>(last - first);
  std::map<Exchange, double> counts;
  for (std::int64_t i = 0; i < counted; ++i) {
    const double turns = static_cast<double>(i) * std::numbers::phi;
    const auto offset =
        counted == last - first ? i : static_cast<std::int64_t>((turns - std::floor(turns)) * length);
    const std::int64_t update = first + 1 + offset;
    counts[timetable.exchange(update, /*ends_run=*/update == config.train.steps)] +=
        length / static_cast<double>(counted);
  }
  return counts;
}

std::vector<Type> compressed_types(Type own) {
  std::vector<Type> types = {Type::kOneBitAdam, Type::kZeroOneAdam, Type::kOneBitLamb};
  std::ranges::stable_partition(
      types, [&](Type type) { return type == (own == Type::kLamb ? Type::kOneBitLamb : own); });
  return types;
}

class Forecaster {
 public:
  Forecaster(const Planner& planner, const Config& config, const Speeds& speeds)
      : planner_(planner),
        config_(config),
        speeds_(speeds),
        network_(speeds.network.value_or(Network{})),
        anatomy_(config, planner.workload()),
        stopwatch_(anatomy_, speeds),
        freeze_(config.compression ? config.compression->freeze_step : usual_freeze(config)),
        steps_(config.train.steps > 0 ? config.train.steps : kRunsInAFreeze * freeze_) {}

  [[nodiscard]] Forecast run() const {
    const Type type = config_.optimizer.type;
    Forecast forecast{
        .network = speeds_.network,
        .compute_ms = stopwatch_.computing_ms(anatomy_),
        .is_measured = speeds_.compute_ms.has_value(),
        .given = scale_to(ranks_of(config_)),
        .uncompressed = phase("whole run", anatomy_, {{Exchange::kWarmUp, steps_}}),
        .has_compressed_twin = config_.compression || type == Type::kAdam || type == Type::kLamb,
        .assumptions = assumptions()};
    if (speeds_.network) {
      for (const std::int64_t ranks : rank_counts()) forecast.scales.push_back(scale_to(ranks));
    }
    if (ranks_of(config_) > 1) {
      for (const Type compressed : compressed_types(type))
        forecast.compressed.push_back(run_under(compressed));
    }
    return forecast;
  }

 private:
  static std::int64_t usual_freeze(const Config& config) {
    const std::int64_t steps = config.train.steps;
    return std::max(config.schedule.warmup_steps,
                    steps > 0 ? kernels::divide_up(steps, kRunsInAFreeze) : kUsualFreeze);
  }

  [[nodiscard]] std::set<std::int64_t> rank_counts() const {
    constexpr std::int64_t kFewest = 8;
    constexpr std::int64_t kMost = 1024;
    std::set counts = {ranks_of(config_)};
    for (std::int64_t ranks = kFewest; ranks <= kMost; ranks *= 2)
      counts.insert(kernels::round_up(ranks, config_.model.moe.ep_size));
    return counts;
  }

  // A shard's update shrinks as ranks are added, but the time is held, so that efficiency is the network's.
  [[nodiscard]] Forecast::Scale scale_to(std::int64_t ranks) const {
    Config wider = config_;
    wider.batch.global = ranks * wider.batch.micro * wider.batch.accumulation;
    const Exchange exchange = ranks > 1 ? usual_exchange(wider) : Exchange::kWarmUp;
    const StepCost step =
        play_step({wider, planner_.workload()}, exchange, stopwatch_.pace(anatomy_), network_);
    return {ranks, wider.batch.global, step.bytes, 1000 * step.seconds};
  }

  [[nodiscard]] Forecast::Phase phase(std::string name, const Anatomy& anatomy,
                                      const std::map<Exchange, double>& counts) const {
    Forecast::Phase sums{std::move(name)};
    double steps = 0;
    for (const auto& [exchange, count] : counts) {
      const StepCost step = play_step(anatomy, exchange, stopwatch_.pace(anatomy), network_);
      steps += count;
      sums.bytes += count * static_cast<double>(step.bytes);
      sums.ms += count * 1000 * step.seconds;
    }
    sums.steps = std::llround(steps);
    return sums;
  }

  [[nodiscard]] Config config_under(Type type) const {
    if (type == config_.optimizer.type) return config_;
    Config changed = config_;
    changed.optimizer.type = type;
    changed.compression = {.freeze_step = freeze_};
    changed.zero.stage = 0;
    changed.zero.optimizer.device = changed.zero.parameters.device = config::Offload::Device::kNone;
    return changed;
  }

  [[nodiscard]] Forecast::Compressed run_under(Type type) const {
    const Config config = config_under(type);
    const Anatomy anatomy(config, planner_.workload());
    Forecast::Compressed run{.optimizer = std::string(name_of(type)),
                             .is_configured = config == config_,
                             .overrides = overrides_between(config_, config),
                             .fits = planner_.room().fit(planner_.estimate(config)) != Fit::kNo,
                             .sign_bytes = play_step(anatomy, Exchange::kGradientSigns).bytes,
                             .whole_run = {"whole run"}};
    const auto add = [&](const char* name, const std::map<Exchange, double>& counts) {
      if (counts.empty()) return;
      const Forecast::Phase& added = run.phases.emplace_back(phase(name, anatomy, counts));
      run.whole_run.steps += added.steps;
      run.whole_run.bytes += added.bytes;
      run.whole_run.ms += added.ms;
    };
    const std::int64_t freeze = std::min(freeze_, steps_);
    std::map<Exchange, double> early = count_exchanges(config, 0, freeze);
    add("warm-up", {{Exchange::kWarmUp, early[Exchange::kWarmUp]}});
    early.erase(Exchange::kWarmUp);
    add("until the freeze", early);
    add("after the freeze", count_exchanges(config, freeze, steps_));
    return run;
  }

  [[nodiscard]] std::vector<std::string> assumptions() const {
    std::vector<std::string> all;
    if (config_.train.steps == 0 && ranks_of(config_) > 1 && (speeds_.network || config_.compression))
      all.push_back(
          fmt::format("the run has {} steps, since its length waits for the data", format_count(steps_)));
    if (!speeds_.network) return all;
    if (!speeds_.compute_ms)
      all.push_back(
          fmt::format("the model's FLOPs run at {}; --compute-ms gives a measured time", stopwatch_.basis()));
    all.push_back(network_.ranks_per_host == 1
                      ? "each rank has a link of its own; with --ranks-per-host they share one"
                      : fmt::format("{} ranks share a link, and messages between them take no time",
                                    network_.ranks_per_host));
    all.push_back(fmt::format(
        "{:.0f}% of a link carries data, a hop takes {:.0f} microseconds, and all ranks are equally fast",
        100 * Network::kPayloadShare, 1e6 * Network::kHopSeconds));
    return all;
  }

  const Planner& planner_;
  const Config& config_;
  const Speeds& speeds_;
  Network network_;
  Anatomy anatomy_;
  Stopwatch stopwatch_;
  std::int64_t freeze_;
  std::int64_t steps_;
};

}  // namespace

Forecast make_forecast(const Planner& planner, const Config& config, const Speeds& speeds) {
  return Forecaster(planner, config, speeds).run();
}

}  // namespace dstrain::plan
