#pragma once

#include <ATen/ATen.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "comm/collective.h"
#include "comm/mesh.h"

namespace dstrain::comm {

class CollectiveLog;
class World;

/// Ranks that exchange training tensors: over NCCL on GPUs, over MPI on CPUs.
///
/// Reductions and gathers work in place on a flat tensor, sum rather than average, and leave the same bits on
/// every rank. Call them only from `Device::submit` or `WorkerLink::submit`, so that all ranks issue them in
/// one order.
class Group {
 public:
  using Runs = std::span<const at::Tensor>;

  Group(int index, int size) : index_(index), size_(size) {}
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  virtual ~Group() = default;

  [[nodiscard]] int size() const { return size_; }
  /// This rank's part of `flat`, which is cut into `size` equal ones.
  [[nodiscard]] at::Tensor mine(const at::Tensor& flat) const {
    return flat.narrow(0, first_of_mine(flat.numel()), flat.numel() / size_);
  }
  [[nodiscard]] std::int64_t first_of_mine(std::int64_t count) const { return count / size_ * index_; }

  void all_reduce(const at::Tensor& flat);
  /// Writes the sum of each rank's part to its `out`, which is `mine(flat)` or lies outside `flat`.
  void reduce_scatter(const at::Tensor& flat, const at::Tensor& out);
  /// Fills `flat` with each rank's `mine(flat)`.
  void all_gather(const at::Tensor& flat);

  /// Run i of `outgoing` goes to rank i modulo `size`, and run i of `incoming` comes from there. Each run is
  /// dense.
  void all_to_all(Runs outgoing, Runs incoming);

  /// Throws SystemError if the network has failed behind a collective that was only queued.
  virtual void check_health() const {}

  /// The bytes that this rank has sent, as a ring algorithm counts them. Replays of a graph are left out.
  [[nodiscard]] std::int64_t bytes_sent() const { return bytes_sent_; }
  /// Logs every later collective in `log`, which must outlive them. `on_host` if no stream runs them.
  void record_in(CollectiveLog& log, bool on_host = false) {
    log_ = &log;
    is_on_host_ = on_host;
  }

  /// Connects this rank's group among `ranks`. This group is the world of their mesh. Collective.
  [[nodiscard]] std::unique_ptr<Group> subgroup(const RankGroup& ranks);

 protected:
  [[nodiscard]] int index() const { return index_; }

 private:
  /// The group of the ranks that give the same `colour`, in their present order. Collective.
  [[nodiscard]] virtual std::unique_ptr<Group> split(int colour, int index, int size) = 0;
  virtual void run_all_to_all(Runs outgoing, Runs incoming) = 0;
  virtual void run_all_reduce(const at::Tensor& flat) = 0;
  virtual void run_reduce_scatter(const at::Tensor& flat, const at::Tensor& out) = 0;
  virtual void run_all_gather(const at::Tensor& flat) = 0;
  /// Tells the watchdog that the next collective begins, at the time that it really does.
  virtual void notify_watchdog(Collective kind);

  void issue(Collective kind, std::int64_t bytes, const std::function<void()>& run);
  [[nodiscard]] std::int64_t bytes_of_passes(const at::Tensor& flat, int passes) const;

  int index_;
  int size_;
  std::atomic<std::int64_t> bytes_sent_ = 0;
  CollectiveLog* log_ = nullptr;
  bool is_on_host_ = false;
};

/// All ranks, over MPI. Sums are taken in fp32 and in rank order whatever type travels, so they are
/// repeatable. A collective that stands still for `timeout_s` throws SystemError, if no watchdog acts first.
std::unique_ptr<Group> make_mpi_group(const World& world, double timeout_s);
/// All ranks, over NCCL and on the current CUDA stream. Collective. Defined only in a CUDA build.
std::unique_ptr<Group> make_nccl_group(const World& world);

/// The groups of a mesh that one rank belongs to, connected.
class Groups {
 public:
  /// Collective. `world` is null for a job of one rank.
  Groups(std::unique_ptr<Group> world, const config::Config& config);

  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  /// `ranks` is the mesh's world or one of its subgroups.
  [[nodiscard]] Group& over(const RankGroup& ranks) const;
  [[nodiscard]] Group& world() const { return *world_; }
  [[nodiscard]] Group& worker() const { return over(mesh_.worker()); }
  [[nodiscard]] Group& expert_parallel() const { return over(mesh_.expert_parallel()); }

  [[nodiscard]] std::int64_t bytes_sent() const;
  void check_health() const;
  /// Logs every later collective in `log`, which must outlive them.
  void record_in(CollectiveLog& log) const;

 private:
  std::unique_ptr<Group> world_;
  Mesh mesh_;
  std::map<RankGroup, std::unique_ptr<Group>> subgroups_;  ///< Only those smaller than the world.
};

}  // namespace dstrain::comm
