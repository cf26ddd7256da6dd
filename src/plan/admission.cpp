#include "plan/admission.h"

#include <algorithm>

#include "base/hash.h"
#include "base/log.h"
#include "base/units.h"
#include "monitor/process.h"
#include "plan/advice.h"
#include "plan/faster_stage.h"
#include "plan/limits.h"
#include "zero/offload.h"

namespace dstrain::plan {
namespace {

std::string describe_shortage(const Planner& planner, const config::Config& config, const Pool& pool) {
  const std::string remedies = list_remedies(planner, config, pool);
  return fmt::format("{}. {}", describe_need(pool, planner.estimate(config)),
                     remedies.empty() ? answer(config, std::nullopt) : "It would fit in" + remedies);
}

/// Refuses a disk that cannot hold the run's result. One that cannot hold all of its checkpoints draws only a
/// warning: a run that ends early saves less, and a save that fails leaves the earlier ones.
void check_output_disk(const fs::path& folder, const Estimate& estimate, std::int64_t model_bytes) {
  std::optional<std::int64_t> free = free_disk_bytes(folder);
  if (!free || *free >= estimate.output) return;
  *free += bytes_under(folder);  // A run that goes on replaces its own files.
  if (*free >= estimate.output) return;
  if (const std::int64_t least = model_bytes + estimate.best + estimate.checkpoint; *free < least) {
    throw InputError(
        "the run could not be saved: it needs {} for its model{}{}, and the disk of {} has room for {}. Make "
        "room, or choose another train.output_dir",
        format_bytes(least), estimate.best > 0 ? ", the best one" : "",
        estimate.checkpoint > 0 ? " and one checkpoint" : "", folder.string(), format_bytes(*free));
  }
  log::warn(
      "{}, and the disk of {} has room for {}. A save that fails ends the run: make room, choose another "
      "folder, or keep fewer checkpoints",
      describe_output(estimate), folder.string(), format_bytes(*free));
}

}  // namespace

Capacity measure_capacity(const comm::World& world, const config::Config& config,
                          const comm::Device& device) {
  Capacity capacity;
  std::optional<std::int64_t> stated;
  std::string gpu_id;
  world.together([&] {
    // Checks that the files can be made.
    zero::open_offload_file(config.zero.optimizer, "optimizer");
    zero::open_offload_file(config.zero.parameters, "param");
    stated = size_in_variable(kHostMemoryVariable);
    capacity.add_host(stated, /*held=*/0);
    capacity.add_disks(config.zero);
    if (!device.torch_device().is_cuda()) return;
    gpu_id = comm::find_gpu(device.torch_device().index()).value_or(comm::Gpu{}).id;
    capacity.pools.push_back({Pool::Kind::kGpu, "the " + device.name(),
                              size_in_variable(kDeviceMemoryVariable).value_or(comm::free_gpu_bytes())});
  });
  // Ranks on one host share a pool if they have the same key for it.
  const auto key_of = [&](const Pool& pool) {
    return fmt::format("{:016x};",
                       hash_text(world.host() + "/" + (pool.kind == Pool::Kind::kGpu ? gpu_id : pool.name)));
  };
  std::string own_keys;
  for (const Pool& pool : capacity.pools) own_keys += key_of(pool);
  const std::vector<std::string> keys = world.all_gather(own_keys);
  const std::vector<std::int64_t> held = world.all_gather(monitor::resident_bytes().own);
  for (Pool& pool : capacity.pools) {
    const std::string key = key_of(pool);
    pool.ranks = 0;
    for (std::size_t rank = 0; rank < keys.size(); ++rank) {
      if (keys[rank].find(key) == std::string::npos) continue;
      ++pool.ranks;
      if (pool.kind == Pool::Kind::kHost && !stated) pool.free += held[rank];
    }
  }
  return capacity;
}

std::int64_t agree_on_micro_batch(const comm::World& world, const Planner& planner,
                                  const config::Config& config) {
  return std::ranges::min(world.all_gather(planner.automatic_micro_batch(config)));
}

bool agree_on_snapshots(const comm::World& world, const Planner& planner, const config::Config& config) {
  const std::int64_t wanted = estimate(config, planner.workload()).staging;
  for (const std::string& host :
       world.all_gather(planner.estimate(config).staging < wanted ? world.host() : "")) {
    if (host.empty()) continue;
    log::warn("training will wait while each checkpoint is written: {} has no room for a copy of {} a rank",
              host, format_bytes(wanted));
    return false;
  }
  return wanted > 0;
}

void admit(const comm::World& world, const Planner& planner, const config::Config& config) {
  std::string warning;
  world.together([&] {
    const Estimate estimate = planner.estimate(config);
    const Pool* pool = planner.capacity().tightest(estimate);
    if (pool == nullptr) return;
    const std::string shortage = describe_shortage(planner, config, *pool);
    if (pool->fit(estimate) == Fit::kNo)
      throw InputError("the job cannot fit on {}: {}\n`dstrain plan` compares all the options", world.host(),
                       shortage);
    warning = fmt::format("the job may not fit on {}: {}", world.host(), shortage);
  });
  world.on_leader([&] {
    check_output_disk(config.train.output_dir, planner.estimate(config),
                      planner.workload().model->saved_bytes());
  });
  for (const std::string& other : world.all_gather(warning)) {
    if (!other.empty()) return log::warn("{}", other);
  }
}

void suggest_stage(const comm::World& world, const Planner& planner, const config::Settings& settings,
                   const comm::Device& device) {
  const Speeds speeds{
      .network = {.ranks_per_host = std::ranges::count(world.all_gather(world.host()), world.host())},
      .gpu_name = device.name()};
  world.on_leader([&] {
    if (const std::optional<FasterStage> faster = faster_stage(planner, settings, settings.config(), speeds))
      log::info("{}", faster->describe());
  });
}

// How much was lacking is not known, so it looks for a step that is worth taking.
std::string advise_after_exhaustion(const Workload& workload, const config::Config& config,
                                    comm::Memory memory) {
  const bool of_gpu = memory == comm::Memory::kGpu;
  Pool pool{.kind = of_gpu ? Pool::Kind::kGpu : Pool::Kind::kHost};
  const std::int64_t planned = pool.needed(estimate(config, workload));
  pool.free = planned - (planned - (of_gpu ? 0 : workload.process)) / 4;
  const std::string remedies = list_remedies(Planner(workload, {{pool}}), config, pool);
  return fmt::format(
      "A rank was planned to need {} ({} bytes), and could not get it. {}", format_bytes(planned), planned,
      remedies.empty() ? "Free some memory, or train a smaller model" : "It would need" + remedies);
}

}  // namespace dstrain::plan
