// The Device of the CPU, whose side stream is a second thread.

#include <cstdlib>
#include <thread>

#include "comm/device/backends.h"

namespace dstrain::comm {
namespace {

class ClockMarker final : public Marker {
 public:
  void wait() const override {}
  [[nodiscard]] bool is_reached() const override { return true; }
  [[nodiscard]] double ms_since(const Marker& earlier) const override {
    return std::chrono::duration<double, std::milli>(time_ - dynamic_cast<const ClockMarker&>(earlier).time_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

class CpuDevice final : public Device {
 public:
  CpuDevice(const World& world, const config::Config& config)
      : groups_(world.size() > 1 ? make_mpi_group(world, config.train.timeout_s) : nullptr, config),
        debug_(config.debug) {}

  [[nodiscard]] at::Device torch_device() const override { return at::kCPU; }
  [[nodiscard]] std::string name() const override { return "CPU"; }
  [[nodiscard]] bool runs_ahead() const override { return debug_.mimic_gpu; }
  [[nodiscard]] const Groups& groups() const override { return groups_; }
  [[nodiscard]] std::unique_ptr<Marker> mark() override { return std::make_unique<ClockMarker>(); }

  Ticket submit(std::function<void()> work) override {
    const Ticket ticket = side_.submit([delay_ms = debug_.collective_delay_ms, work = std::move(work)] {
      std::this_thread::sleep_for(std::chrono::milliseconds(delay_ms));
      work();
    });
    if (!debug_.overlap) join();
    return ticket;
  }
  void wait(Ticket ticket) override { side_.wait(ticket); }
  void join() override { side_.join(); }

 private:
  Groups groups_;
  config::Debug debug_;
  WorkQueue side_;
};

}  // namespace

std::unique_ptr<Device> open_cpu(const World& world, const config::Config& config) {
  const int threads = set_thread_count(world);
  use_compact_allocator();
  // oneDNN and LibTorch's wrapper of it each remember 1,024 shapes. Token counts change with every step, so
  // only the current step's are of use, and the rest make the heap grow by gigabytes.
  for (const char* cache : {"ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"}) setenv(cache, "16", 0);
  print_placements(
      gather_placements(world, "", fmt::format("CPU, {} thread{}", threads, threads == 1 ? "" : "s")));
  return std::make_unique<CpuDevice>(world, config);
}

}  // namespace dstrain::comm
