#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "comm/group.h"
#include "comm/work_queue.h"
#include "comm/world.h"
#include "config/config.h"

namespace dstrain::comm {

/// A point on the stream that was being issued to: the main one, or inside `submit` the side one.
class Marker {
 public:
  virtual ~Marker() = default;
  /// Blocks the host until the device gets there. Throws SystemError after train.timeout_s.
  virtual void wait() const = 0;
  [[nodiscard]] virtual bool is_reached() const = 0;
  /// Both markers must have been reached.
  [[nodiscard]] virtual double ms_since(const Marker& earlier) const = 0;
};

/// What one rank computes on. The main stream runs the model, and the side stream runs collectives beside it.
/// On a GPU they are CUDA streams. On the CPU they are the calling thread and a second one, so that code
/// which forgets to wait is wrong there too, where tests can see it.
class Device {
 public:
  Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device();

  [[nodiscard]] virtual at::Device torch_device() const = 0;
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual const Groups& groups() const = 0;
  /// `Mesh::across_workers`, for tensors on the host. It is for a `WorkerLink` alone.
  [[nodiscard]] Group& across_workers() const { return *across_workers_; }

  /// Queues `work` on the side stream, after everything issued so far on either stream. It may run after the
  /// caller is gone, so it must hold its tensors by value; and they must not be freed before it is waited
  /// for.
  virtual Ticket submit(std::function<void()> work) = 0;
  /// Makes the main stream wait for one piece of work, or for all of it.
  virtual void wait(Ticket ticket) = 0;
  virtual void join() = 0;

  [[nodiscard]] virtual std::unique_ptr<Marker> mark() = 0;

  /// Whether steps should be captured once for each shape and replayed, and their results read late.
  [[nodiscard]] virtual bool runs_ahead() const = 0;
  /// Records the device work that `issue` would queue, which must end joined, and returns a function that
  /// replays it. Replays share their memory, so no tensor made inside may outlive `issue`. Where there are no
  /// graphs the result is `issue` itself, which must therefore hold its values as a graph would: by copy.
  [[nodiscard]] virtual std::function<void()> capture(const std::function<void()>& issue) { return issue; }
  /// Zeroed host memory that starts on a page, and takes up room only once it is used. If `pinned`, copies
  /// between it and a GPU do not block the host.
  [[nodiscard]] at::Tensor host_memory(std::int64_t count, DType dtype, bool pinned) const;
  /// Gives back the memory that is cached for reuse. Graphs and eager work cannot share theirs, so call it
  /// between the two, while there is no graph.
  virtual void release_cached_memory() {}
  /// Makes the calling thread issue to the main stream. The thread that opened the device does so already.
  virtual void adopt_thread() const {}
  /// Seeds the generator that library attention kernels draw their dropout from.
  virtual void seed_library_kernels(std::uint64_t /*seed*/) {}
  /// The most device memory held so far. 0 on the CPU.
  [[nodiscard]] virtual std::int64_t peak_bytes() const { return 0; }
  /// Prints what comms_logger asks for, when the work is done.
  void report_collectives();

 private:
  friend std::unique_ptr<Device> open_device(const World& world, const config::Config& config);

  /// Returns the function that unpins it.
  [[nodiscard]] virtual std::function<void()> pin(void* /*address*/, std::size_t /*bytes*/) const {
    return [] {};
  }

  const World* world_ = nullptr;
  std::unique_ptr<CollectiveLog> log_;
  std::unique_ptr<Group> across_workers_;
};

/// Chooses each rank's device, prints the map, and connects the ranks. train.timeout_s limits `world`'s waits
/// from here until the device is closed. Collective.
std::unique_ptr<Device> open_device(const World& world, const config::Config& config);

}  // namespace dstrain::comm
