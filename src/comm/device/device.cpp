#include "comm/device/device.h"

#include <ATen/Parallel.h>
#include <mpi.h>
#include <sched.h>
#include <sys/mman.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/cgroups.h"
#include "base/log.h"
#include "comm/collective_log.h"
#include "comm/device/backends.h"
#include "comm/device/memory.h"
#include "comm/device/own_device.h"
#include "comm/tensors.h"

namespace dstrain::comm {
namespace {

bool has_gpu_device_files() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

}  // namespace

Device::Device() = default;

Device::~Device() {
  if (world_ != nullptr) world_->unlimit_waits();
}

// LibTorch's own pinned allocator rounds each size up to a power of two, which could waste half of a host.
at::Tensor Device::host_memory(std::int64_t count, DType dtype, bool pinned) const {
  const auto bytes = static_cast<std::size_t>(count * bytes_of(dtype));
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  madvise(address, bytes, MADV_HUGEPAGE);
  const auto release = [bytes, unpin = pinned ? pin(address, bytes) : [] {}](void* memory) {
    unpin();
    munmap(memory, bytes);
  };
  return at::from_blob(address, {count}, release, at::dtype(scalar_type(dtype)));
}

void Device::report_collectives() {
  if (!log_) return;
  join();
  log_->report();
}

std::vector<Placement> gather_placements(const World& world, const std::string& id,
                                         const std::string& label) {
  const std::vector<std::string> hosts = world.all_gather(world.host());
  const std::vector<std::string> ids = world.all_gather(id);
  const std::vector<std::string> labels = world.all_gather(label);
  std::vector<Placement> placements(world.size());
  for (int rank = 0; rank < world.size(); ++rank) placements[rank] = {hosts[rank], ids[rank], labels[rank]};
  return placements;
}

int set_thread_count(const World& world) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  sched_getaffinity(0, sizeof cores, &cores);
  const std::vector<Placement> placements =
      gather_placements(world, {reinterpret_cast<const char*>(&cores), sizeof cores}, "");
  int share = CPU_COUNT(&cores) / count_sharing(placements, world.rank());
  if (const std::optional<int> quota = cpu_quota())
    share = std::min(
        share, *quota / static_cast<int>(std::ranges::count(placements, world.host(), &Placement::host)));
  const int threads = std::getenv("OMP_NUM_THREADS") != nullptr ? at::get_num_threads() : std::max(1, share);
  at::set_num_threads(threads);
  return threads;
}

void print_placements(std::span<const Placement> placements) {
  for (const std::string& line : describe_placements(placements)) log::info("{}", line);
}

std::vector<std::string> library_versions() {
  std::vector<std::string> lines = cuda_library_versions();
  lines.insert(lines.begin(), "LibTorch " TORCH_VERSION);
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view banner = text.data();
  lines.emplace_back(banner.substr(0, banner.find_first_of(",\n")));
  return lines;
}

namespace {

/// The index of this rank's GPU. None for the CPU.
std::optional<int> agree_on_gpus(const World& world, config::Train::Device wanted) {
  const std::vector<std::string> hosts = world.all_gather(world.host());
  const auto local_rank =
      static_cast<int>(std::count(hosts.begin(), hosts.begin() + world.rank(), world.host()));
  VisibleGpus gpus;
  std::optional<int> gpu;
  world.together([&] {
    if (wanted != config::Train::Device::kCpu) gpus = find_visible_gpus(has_gpu_device_files());
    gpu = choose_gpu(wanted, gpus, local_rank);
  });

  const std::vector<std::string> kinds = world.all_gather(gpu ? "gpu" : "cpu");
  const auto without_gpu = std::ranges::find(kinds, "cpu") - kinds.begin();
  if (without_gpu < world.size() && std::ranges::count(kinds, "gpu") > 0) {
    throw InputError(
        "rank {} on {} sees no GPU, but other ranks do. Give every rank one, or --set train.device=cpu",
        without_gpu, hosts[without_gpu]);
  }
  if (!gpu && wanted == config::Train::Device::kAuto) {
    log::warn("running on the CPU: {}. Set train.device to \"cpu\" if that is what you want", gpus.problem);
  }
  return gpu;
}

}  // namespace

std::unique_ptr<Device> open_own_device(const World& ranks, const World& alone,
                                        const config::Config& config) {
  const std::optional<int> gpu = agree_on_gpus(ranks, config.train.device);
  std::unique_ptr<Device> device = gpu ? open_gpu(alone, config, *gpu) : open_cpu(alone, config);
  set_thread_count(ranks);
  return device;
}

std::unique_ptr<Device> open_device(const World& world, const config::Config& config) {
  const std::optional<int> gpu = agree_on_gpus(world, config.train.device);
  world.note_step(0);
  world.limit_waits(config.train.timeout_s);
  std::unique_ptr<Device> device = gpu ? open_gpu(world, config, *gpu) : open_cpu(world, config);
  device->world_ = &world;
  device->across_workers_ =
      make_mpi_group(world, config.train.timeout_s)->subgroup(device->groups().mesh().across_workers());
  if (config.monitors.collectives.enabled) {
    device->log_ = std::make_unique<CollectiveLog>(*device, config.monitors.collectives);
    device->groups().record_in(*device->log_);
    if (device->across_workers_->size() > 1)
      device->across_workers_->record_in(*device->log_, /*on_host=*/true);
  }
  return device;
}

}  // namespace dstrain::comm
