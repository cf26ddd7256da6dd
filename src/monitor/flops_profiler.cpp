#include "monitor/flops_profiler.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "monitor/cards.h"

namespace dstrain::monitor {
namespace {

/// "1.234 GFLOP".
std::string format_flops(double flops) {
  constexpr std::array kPrefixes = {"", "k", "M", "G", "T", "P", "E"};
  std::size_t prefix = 0;
  for (; flops >= 1000 && prefix + 1 < kPrefixes.size(); ++prefix) flops /= 1000;
  return fmt::format("{:.4g} {}FLOP", flops, kPrefixes.at(prefix));
}

BlockWork sum_of(std::span<const BlockWork> blocks) {
  BlockWork sum;
  for (const BlockWork& block : blocks) {
    sum.parameters += block.parameters;
    sum.forward_flops += block.forward_flops;
    sum.backward_flops += block.backward_flops;
  }
  return sum;
}

double flops_of(const BlockWork& work) { return work.forward_flops + work.backward_flops; }

std::string table_of(std::span<const BlockWork> blocks) {
  std::size_t width = 0;
  for (const BlockWork& block : blocks) width = std::max(width, block.name.size());
  const auto row = [&](std::string_view name, const auto&... cells) {
    return fmt::format("\n  {:<{}}", name, width) + (fmt::format("  {:>13}", cells) + ...);
  };
  const double total = flops_of(sum_of(blocks));
  std::string table = row("block", "parameters", "forward", "backward", "share");
  for (const BlockWork& block : blocks) {
    table += row(block.name, format_count(block.parameters), format_flops(block.forward_flops),
                 format_flops(block.backward_flops), fmt::format("{:.1f}%", 100 * flops_of(block) / total));
  }
  return table;
}

}  // namespace

FlopsProfiler::FlopsProfiler(const config::Config& config, std::string device_name)
    : config_(&config), device_name_(std::move(device_name)) {
  const std::optional<fs::path>& path = config.monitors.flops.output_file;
  if (!path) return;
  try {
    std::error_code reported_by_opening;
    fs::create_directories(fs::absolute(*path).parent_path(), reported_by_opening);
    file_.emplace(*path);
  } catch (const SystemError& error) {
    log::warn("flops_profiler uses the log: {}. Choose another flops_profiler.output_file", error.what());
  }
}

// As in DeepSpeed, profile_step steps go before the one that is profiled. Every launch needs that warm-up.
void FlopsProfiler::record(const StepRecord& step, std::span<const BlockWork> blocks) {
  const bool is_last = step.step == config_->train.steps || step.step == config_->train.stop_after_step;
  if (++steps_seen_ <= config_->monitors.flops.profile_step && !is_last) return;
  flops_ += flops_of(sum_of(blocks));
  ms_ += step.step_ms;
  if (first_step_ == 0) {
    first_step_ = step.step;
    print(profile(step, blocks));
  } else if (is_last) {
    print(fmt::format("flops of steps {} to {} of {}: {}", first_step_, step.step,
                      config_->train.output_dir.string(), describe_rate(flops_, ms_)));
  }
}

std::string FlopsProfiler::profile(const StepRecord& step, std::span<const BlockWork> blocks) const {
  const BlockWork sum = sum_of(blocks);
  const auto exactly = [](double flops) {
    return fmt::format("{} ({})", format_flops(flops), format_count(std::llround(flops)));
  };
  return fmt::format(
      "flops profile of step {} of {}\n"
      "  parameters  {}\n"
      "  forward     {}\n"
      "  backward    {}\n"
      "  time        {:.2f} ms\n"
      "  achieved    {}{}",
      step.step, config_->train.output_dir.string(), format_count(sum.parameters), exactly(sum.forward_flops),
      exactly(sum.backward_flops), step.step_ms, describe_rate(flops_of(sum), step.step_ms),
      config_->monitors.flops.detailed ? table_of(blocks) : "");
}

std::string FlopsProfiler::describe_rate(double flops, double ms) const {
  const config::Batch& batch = config_->batch;
  const std::int64_t ranks = batch.global / (batch.micro * batch.accumulation);
  const double rate = flops / (ms / 1000) / static_cast<double>(ranks);
  const DType dtype = config_->precision.parameters;
  const std::optional<double> peak = peak_flops(device_name_, dtype);
  if (!peak) {
    return fmt::format("{}/s per rank; its share of the peak is unknown: there is no {} figure for {}",
                       format_flops(rate), name_of(dtype), device_name_);
  }
  return fmt::format("{}/s per rank, {:.1f}% of the dense {} peak of {} ({}/s)", format_flops(rate),
                     100 * rate / *peak, name_of(dtype), device_name_, format_flops(*peak));
}

void FlopsProfiler::print(const std::string& text) {
  if (!file_) return log::info("{}", text);
  try {
    file_->write(text + "\n");
    file_->flush();
    log::info("flops_profiler: added to {}", config_->monitors.flops.output_file->string());
  } catch (const SystemError& error) {
    log::warn("flops_profiler uses the log from here on: {}", error.what());
    file_.reset();
    log::info("{}", text);
  }
}

}  // namespace dstrain::monitor
