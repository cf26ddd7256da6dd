#include <cmath>

#include "base/log.h"
#include "base/units.h"
#include "commands.h"
#include "job/catalog.h"
#include "job/workload.h"
#include "monitor/cards.h"
#include "monitor/process.h"
#include "plan/limits.h"
#include "plan/report.h"

namespace dstrain::app {
namespace {

using plan::Pool;

constexpr std::int64_t kUsualRanksPerHost = 8;
/// What a rank will hold once it has started what a plan does not. CUDA's are allowances, not measurements.
constexpr std::int64_t kCudaOnGpu = std::int64_t{768} << 20U;
constexpr std::int64_t kCudaOnHost = std::int64_t{1} << 30U;
constexpr std::int64_t kMpiOnHost = std::int64_t{8} << 20U;

struct PlanArguments {
  std::optional<std::string> gpu;
  std::optional<std::string> device_memory;
  std::optional<std::string> host_memory;
  std::optional<std::int64_t> ranks_per_host;
  std::optional<std::string> link_speed;
  std::optional<std::string> intra_host_speed;
  std::optional<double> compute_ms;
  bool json = false;
};

std::optional<std::int64_t> stated_size(const std::optional<std::string>& text, const char* flag,
                                        const char* variable) {
  return text ? plan::parse_size(*text, flag) : plan::size_in_variable(variable);
}

/// By default the ranks are spread evenly over the fewest hosts. A link between hosts means that there are
/// several.
std::int64_t ranks_per_host_among(std::int64_t ranks, const PlanArguments& arguments) {
  const std::int64_t hosts = kernels::divide_up(ranks, kUsualRanksPerHost);
  return arguments.ranks_per_host.value_or(
      hosts == 1 && arguments.link_speed ? 1 : kernels::divide_up(ranks, hosts));
}

/// The ranks that share a host's memory and its link. The config's own workers or groups are taken for hosts.
std::int64_t ranks_per_host_of(const PlanArguments& arguments, const config::Config& config) {
  const std::int64_t ranks = plan::ranks_of(config);
  for (const std::int64_t group :
       {config.diloco ? ranks / config.diloco->workers : 0, config.zero.group_size}) {
    if (!arguments.ranks_per_host && group > 0 && group < ranks && group <= kUsualRanksPerHost) return group;
  }
  return ranks_per_host_among(ranks, arguments);
}

config::Request with_ranks_and_hosts(const comm::World& world, config::Request request,
                                     const PlanArguments& arguments) {
  std::int64_t ranks = request.ranks.value_or(world.size());
  if (!request.ranks && ranks == 1) {
    world.together([&] {
      const config::Settings settings(request, job::catalog());
      ranks = std::max(plan::ranks_of(settings.config()), comm::Mesh::fewest_ranks(settings.config()));
    });
  }
  request.ranks = ranks;
  request.hosts = kernels::divide_up(ranks, ranks_per_host_among(ranks, arguments));
  return request;
}

/// The machine that is planned for: this one, unless the arguments or the config describe another.
struct Target {
  std::optional<comm::Gpu> gpu;  ///< Its size is 0 if that is not known.
  bool is_here = true;
};

/// --device-memory may give the card another size.
comm::Gpu named_gpu(const PlanArguments& arguments, const config::Config& config) {
  const monitor::Card& card = monitor::card_called(arguments.gpu.value_or(""), "--gpu");
  if (card.is_turing && config.precision.parameters == DType::kBFloat16) {
    throw InputError(
        "the config trains in bf16, which the {} lacks: --set bf16.enabled=false --set fp16.enabled=true",
        card.name);
  }
  return {.name = std::string(card.name),
          .total_bytes = arguments.device_memory
                             ? plan::parse_size(*arguments.device_memory, "--device-memory")
                             : card.memory_bytes(),
          .has_flash_attention = !card.is_turing};
}

Target target_of(const PlanArguments& arguments, const config::Config& config) {
  using Wanted = config::Train::Device;
  const Wanted wanted = config.train.device;
  if (arguments.gpu) return {named_gpu(arguments, config), /*is_here=*/false};
  if (!arguments.device_memory && wanted == Wanted::kCpu) return {};
  if (const auto size = stated_size(arguments.device_memory, "--device-memory", plan::kDeviceMemoryVariable))
    return {comm::Gpu{.name = "GPU", .total_bytes = *size}, /*is_here=*/false};
  if (const std::optional<comm::Gpu> gpu = comm::find_gpu(0)) return {gpu};
  return wanted == Wanted::kCuda ? Target{comm::Gpu{}, /*is_here=*/false} : Target{};
}

plan::Capacity capacity_of(const PlanArguments& arguments, const Target& target, const config::Config& config,
                           std::int64_t ranks_per_host) {
  plan::Capacity capacity;
  const auto host_memory = stated_size(arguments.host_memory, "--host-memory", plan::kHostMemoryVariable);
  if (host_memory || target.is_here) capacity.add_host(host_memory, monitor::resident_bytes().own);
  if (target.is_here) capacity.add_disks(config.zero);
  for (Pool& pool : capacity.pools) pool.ranks = ranks_per_host;
  if (target.gpu && target.gpu->total_bytes > 0) {
    capacity.pools.insert(capacity.pools.begin(),
                          {Pool::Kind::kGpu, "the " + target.gpu->name,
                           std::max<std::int64_t>(0, target.gpu->total_bytes - kCudaOnGpu)});
  }
  return capacity;
}

std::vector<std::string> assumptions_about(const Target& target, const plan::Capacity& capacity,
                                           const config::Config& config) {
  std::vector<std::string> assumptions;
  if (target.gpu) {
    assumptions.push_back(fmt::format("CUDA and NCCL take {} of each GPU, and {} of the host for each rank",
                                      format_bytes(kCudaOnGpu), format_bytes(kCudaOnHost)));
  }
  if (target.gpu && !target.is_here && monitor::find_card(target.gpu->name) == nullptr)
    assumptions.emplace_back("the GPU is an Ampere or later, and so has FlashAttention");
  if (!capacity.has(Pool::Kind::kHost))
    assumptions.emplace_back("hosts have enough memory, since there is no --host-memory");
  if (!capacity.has(Pool::Kind::kDisk) && !capacity.has(Pool::Kind::kOptimizerDisk))
    assumptions.emplace_back("nvme_path has enough space");
  if (config.model.moe.num_experts > 0 && !config.model.moe.drop_tokens)
    assumptions.emplace_back("tokens spread evenly over the experts");
  return assumptions;
}

plan::Speeds speeds_of(const PlanArguments& arguments, const Target& target, const config::Config& config) {
  constexpr double kShortestMs = 1e-3;
  constexpr double kLongestMs = 1e9;
  plan::Speeds speeds{.network = {.ranks_per_host = ranks_per_host_of(arguments, config),
                                  .has_rings = target.gpu.has_value()},
                      .compute_ms = arguments.compute_ms,
                      .gpu_name = target.gpu ? target.gpu->name : ""};
  plan::Network& network = speeds.network;
  if (arguments.link_speed) network.bytes_per_s = plan::parse_rate(*arguments.link_speed, "--link-speed");
  if (const monitor::Card* card = monitor::find_card(speeds.gpu_name))
    network.inside_bytes_per_s = 1e9 * card->link_gb_per_s;
  if (arguments.intra_host_speed)
    network.inside_bytes_per_s = plan::parse_rate(*arguments.intra_host_speed, "--intra-host-speed");
  const bool can_predict =
      network.knows_link() || (network.knows_inside() && plan::ranks_of(config) <= network.ranks_per_host);
  if (!can_predict && (speeds.compute_ms || arguments.intra_host_speed)) {
    throw InputError("{} is for a prediction, which needs --link-speed too",
                     speeds.compute_ms ? "--compute-ms" : "--intra-host-speed");
  }
  if (!speeds.compute_ms) return speeds;
  if (const double ms = *speeds.compute_ms; std::isnan(ms) || ms < kShortestMs || ms > kLongestMs)
    throw InputError("--compute-ms is {}, but it must be from {} to {}", ms, kShortestMs, kLongestMs);
  return speeds;
}

void show_plan(const comm::World& world, const config::Request& given, const PlanArguments& arguments) {
  log::reserve_standard_output();
  const config::Request request = with_ranks_and_hosts(world, given, arguments);
  config::Settings settings = load_settings(world, request);
  const Target target = target_of(arguments, settings.config());
  const plan::Speeds speeds = speeds_of(arguments, target, settings.config());
  job::Job job =
      job::Job::for_plan(world, std::move(settings), cache_request(request, data::CacheUse::kInspect));
  const config::Config& config = job.config();

  plan::Workload workload = job::workload_of(job, target.gpu);
  if (target.gpu) workload.process += kCudaOnHost;
  if (plan::ranks_of(config) > 1 && world.size() == 1) workload.process += kMpiOnHost;
  const std::int64_t ranks_per_host = std::min(plan::ranks_of(config), speeds.network.ranks_per_host);
  const plan::Planner planner(std::move(workload), capacity_of(arguments, target, config, ranks_per_host));

  std::vector<std::string> assumptions = job.assumptions();
  std::ranges::move(assumptions_about(target, planner.capacity(), config), std::back_inserter(assumptions));
  if (!arguments.ranks_per_host && (ranks_per_host < plan::ranks_of(config) || arguments.link_speed)) {
    assumptions.push_back(
        ranks_per_host == 1
            ? "each rank has a host of its own; --ranks-per-host changes that"
            : fmt::format("a host has {} ranks; --ranks-per-host changes that", ranks_per_host));
  }
  if (job.settings().leaves_micro_batch_open()) job.set_micro_batch(planner.automatic_micro_batch(config));
  print(world, plan::report(planner, job.settings(), assumptions, speeds, arguments.json));
}

}  // namespace

Action plan_command(CLI::App& parser, config::Request& request) {
  const auto arguments = std::make_shared<PlanArguments>();
  add_ranks_option(parser, request);
  parser.add_option("--gpu", arguments->gpu, "Plan for this card, such as 2080ti, t4, a100-40 or h100")
      ->type_name("NAME");
  parser
      .add_option("--device-memory", arguments->device_memory,
                  "Plan for GPUs of this size, such as 11GB or 80GiB")
      ->type_name("SIZE");
  parser.add_option("--host-memory", arguments->host_memory, "The memory that the job may use on each host")
      ->type_name("SIZE");
  parser
      .add_option("--ranks-per-host", arguments->ranks_per_host,
                  "The ranks that share a host's memory and link. Default: up to 8")
      ->check(CLI::Range(1, 1 << 20));
  parser
      .add_option("--link-speed", arguments->link_speed,
                  "Compare layouts over links of this speed between hosts, such as 10Gbit")
      ->type_name("RATE");
  parser
      .add_option("--intra-host-speed", arguments->intra_host_speed,
                  "A rank's link inside a host, such as 32GB/s. Default: the card's")
      ->type_name("RATE");
  parser.add_option("--compute-ms", arguments->compute_ms, "The measured time of one rank's share of a step")
      ->check(CLI::PositiveNumber);
  parser.add_flag("--json", arguments->json, "Print the plan as JSON");
  return [&request, arguments](const comm::World& world) { show_plan(world, request, *arguments); };
}

}  // namespace dstrain::app
