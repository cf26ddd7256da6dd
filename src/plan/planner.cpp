#include "plan/planner.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <span>

#include "config/sections.h"
#include "data/splits/hold_out.h"
#include "plan/limits.h"

namespace dstrain::plan {
namespace {

using config::Config;
using zero::Tier;

struct Sharding {
  int stage;
  Tier optimizer = Tier::kNone;
  Tier parameters = Tier::kNone;
};

constexpr std::array kStages = {Sharding{0}, Sharding{1}, Sharding{2}, Sharding{3}};
constexpr std::array kOffloads = {Sharding{2, Tier::kCpu}, Sharding{3, Tier::kCpu},
                                  Sharding{3, Tier::kCpu, Tier::kCpu}, Sharding{3, Tier::kNvme},
                                  Sharding{3, Tier::kNvme, Tier::kNvme}};

Config with_sharding(Config config, const Sharding& sharding, bool recomputes) {
  config.zero.stage = sharding.stage;
  if (sharding.stage == 0) config.zero.group_size = 0;
  config.zero.optimizer.device = sharding.optimizer;
  config.zero.parameters.device = sharding.parameters;
  config.recomputes = recomputes;
  return config;
}

/// Whether a layout gathers LoRA's base in every pass. Lower stages send next to nothing, so that costs more
/// than recomputation on any but the fastest links.
bool gathers_frozen_base(const Config& layout) {
  return layout.model.lora.is_on() && layout.zero.stage == kStages.back().stage;
}

/// Whether `layout` takes nothing back that `config` has asked for.
bool only_adds(const Config& layout, const Config& config) {
  return layout.zero.stage >= config.zero.stage &&
         layout.zero.optimizer.device >= config.zero.optimizer.device &&
         layout.zero.parameters.device >= config.zero.parameters.device &&
         (layout.recomputes || !config.recomputes);
}

/// The ways to cut a rank's share of the batch into micro-batches of at most the present size, largest first.
std::vector<Config> splits_of(const Config& config) {
  const std::int64_t share = config.batch.micro * config.batch.accumulation;
  std::vector<Config> splits;
  for (const std::int64_t accumulation : config::divisors(share)) {
    if (share / accumulation > config.batch.micro) continue;
    splits.emplace_back(config).batch = {config.batch.global, share / accumulation, accumulation};
  }
  return splits;
}

std::optional<dev_t> disk_of(const config::Offload& offload) {
  struct stat status{};
  if (offload.device != config::Offload::Device::kNvme || stat(offload.nvme_path.c_str(), &status) != 0)
    return std::nullopt;
  return status.st_dev;
}

}  // namespace

std::int64_t Pool::needed(const Estimate& estimate) const {
  if (kind == Kind::kGpu) return ranks * estimate.device();
  if (kind == Kind::kHost) return ranks * (estimate.host() - estimate.shared) + estimate.shared;
  if (kind == Kind::kDisk) return ranks * estimate.disk();
  return ranks * (kind == Kind::kOptimizerDisk ? estimate.optimizer_file : estimate.weights_file);
}

Fit Pool::fit(const Estimate& estimate) const {
  const auto need = static_cast<double>(needed(estimate));
  // How far under and over the truth an estimate may be. A GPU's errs on the high side, but NCCL, graphs and
  // libraries' code also take memory that is not LibTorch's. Files are of exactly their planned size.
  const double under = kind == Kind::kGpu ? 0.1 : kind == Kind::kHost ? 0.05 : 0;
  const double over = kind == Kind::kGpu ? 0.15 : under;
  if (need * (1 + under) <= static_cast<double>(free)) return Fit::kYes;
  return need > (1 + over) * static_cast<double>(free + swap) ? Fit::kNo : Fit::kDoubtful;
}

const Pool* Capacity::tightest(const Estimate& estimate) const {
  const auto worst = std::ranges::max_element(pools, {}, [&](const Pool& pool) {
    return std::pair(pool.fit(estimate), pool.needed(estimate) - pool.free);
  });
  return worst == pools.end() || worst->fit(estimate) == Fit::kYes ? nullptr : &*worst;
}

Fit Capacity::fit(const Estimate& estimate) const {
  const Pool* pool = tightest(estimate);
  return pool == nullptr ? Fit::kYes : pool->fit(estimate);
}

bool Capacity::has(Pool::Kind kind) const { return std::ranges::count(pools, kind, &Pool::kind) > 0; }

void Capacity::add_host(std::optional<std::int64_t> stated, std::int64_t held) {
  if (stated) {
    pools.push_back({.name = "the host", .free = *stated});
    return;
  }
  for (const HostLimit& limit : read_host_limits())
    pools.push_back({.name = limit.name, .free = limit.free + held, .swap = limit.swap});
}

void Capacity::add_disks(const config::Zero& zero) {
  const auto add = [&](Pool::Kind kind, const fs::path& folder) {
    if (const std::optional<std::int64_t> free = free_disk_bytes(folder))
      pools.push_back({kind, "the disk of " + folder.string(), *free});
  };
  const std::optional<dev_t> optimizer = disk_of(zero.optimizer);
  const std::optional<dev_t> weights = disk_of(zero.parameters);
  if (optimizer && weights && optimizer != weights) {
    add(Pool::Kind::kOptimizerDisk, zero.optimizer.nvme_path);
    add(Pool::Kind::kWeightsDisk, zero.parameters.nvme_path);
  } else if (optimizer || weights) {
    add(Pool::Kind::kDisk, (optimizer ? zero.optimizer : zero.parameters).nvme_path);
  }
}

Estimate Planner::estimate(const Config& config) const {
  Estimate estimate = plan::estimate(config, workload_);
  for (const Pool& pool : capacity_.pools) {
    if (pool.kind == Pool::Kind::kHost && pool.fit(estimate) != Fit::kYes) estimate.staging = 0;
  }
  return estimate;
}

int Planner::lowest_stage(const Config& config) {
  if (config.zero.parameters.device != Tier::kNone) return kStages.back().stage;
  return config.zero.optimizer.device == Tier::kNone ? 0 : 1;
}

// A compressed optimizer needs ranks that hold the same weights.
int Planner::highest_stage(const Config& config) {
  return config.compression && config.zero.group_size == 0 ? 0 : kStages.back().stage;
}

std::vector<Config> Planner::layouts(const Config& config) {
  std::vector<Config> all;
  for (const bool recomputes : {false, true}) {
    for (const Sharding& sharding : kStages) all.push_back(with_sharding(config, sharding, recomputes));
  }
  std::ranges::stable_partition(all, std::not_fn(gathers_frozen_base));
  for (const Sharding& sharding : kOffloads) {
    for (const bool recomputes : {false, true}) all.push_back(with_sharding(config, sharding, recomputes));
  }
  std::erase_if(all, [&](const Config& layout) {
    return layout.zero.stage > highest_stage(config) ||
           (config.compression && layout.zero.optimizer.device != Tier::kNone);
  });
  return all;
}

// The smallest need not come nearest: accumulating takes a wider gradient.
std::int64_t Planner::automatic_micro_batch(const Config& config) const {
  std::int64_t nearest = config.batch.micro;
  std::int64_t least_shortfall = std::numeric_limits<std::int64_t>::max();
  for (const Config& split : splits_of(config)) {
    const Estimate needs = estimate(split);
    const Pool* pool = capacity_.tightest(needs);
    if (pool == nullptr) return split.batch.micro;
    if (const std::int64_t shortfall = pool->needed(needs) - pool->free; shortfall < least_shortfall) {
      least_shortfall = shortfall;
      nearest = split.batch.micro;
    }
  }
  return nearest;
}

std::optional<Config> Planner::with_fitting_batch(const Config& config) const {
  for (Config& split : splits_of(config)) {
    if (fits(split)) return split;
    if (!data::has_evaluation(split.data) || split.train.eval_batch_size <= split.batch.micro) continue;
    split.train.eval_batch_size = split.batch.micro;
    if (fits(split)) return split;
  }
  return std::nullopt;
}

std::optional<Config> Planner::pick(const Config& config) const {
  for (const Sharding& sharding : std::span(kStages).first(highest_stage(config) + 1)) {
    Config layout = with_sharding(config, sharding, /*recomputes=*/false);
    if (!gathers_frozen_base(layout) && fits(layout)) return layout;
  }
  for (const Config& layout : layouts(config)) {
    if (std::optional<Config> fitting = with_fitting_batch(layout)) return fitting;
  }
  return std::nullopt;
}

// More ranks shard nothing at stage 0, so the stage may rise with them.
std::optional<Config> Planner::with_more_ranks(const Config& config) const {
  for (const std::int64_t ranks : config::divisors(config.batch.global)) {
    if (ranks <= ranks_of(config) || ranks % comm::Mesh::fewest_ranks(config) != 0) continue;
    const std::int64_t share = config.batch.global / ranks;
    const std::vector<std::int64_t> sizes = config::divisors(share);
    const std::int64_t micro = *std::prev(std::ranges::upper_bound(sizes, config.batch.micro));
    Config wider = config;
    wider.batch = {config.batch.global, micro, share / micro};
    for (; wider.zero.stage <= highest_stage(config); ++wider.zero.stage) {
      if (fits(wider)) return wider;
    }
  }
  return std::nullopt;
}

std::vector<Config> Planner::remedies(const Config& config) const {
  std::vector<Config> stronger = layouts(config);
  std::erase_if(stronger, [&](const Config& layout) { return !only_adds(layout, config); });
  std::vector<Config> found;
  if (std::optional<Config> smaller = with_fitting_batch(config)) found.push_back(*smaller);
  Config recomputing = config;
  recomputing.recomputes = true;
  if (fits(recomputing)) found.push_back(recomputing);
  const auto higher = std::ranges::find_if(
      stronger, [&](const Config& layout) { return layout.recomputes == config.recomputes && fits(layout); });
  if (higher != stronger.end()) found.push_back(*higher);
  Config one_group = config;
  one_group.zero.group_size = 0;
  if (config.zero.group_size > 0 && !config.compression && fits(one_group)) found.push_back(one_group);
  for (auto layout = stronger.begin(); found.empty() && layout != stronger.end(); ++layout) {
    if (std::optional<Config> combined = with_fitting_batch(*layout)) found.push_back(*combined);
  }
  if (std::optional<Config> wider = with_more_ranks(config)) found.push_back(*wider);
  return found;
}

}  // namespace dstrain::plan
