#pragma once

#include <ATen/ATen.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "comm/collective.h"

namespace dstrain::comm {

class CollectiveLog;

/// Ranks that exchange training tensors: over NCCL on GPUs, over MPI on CPUs.
///
/// Reductions and gathers work in place on a flat tensor, sum rather than average, and leave the same bits on
/// every rank. Call them only from `Device::submit`, so that all ranks issue them in one order.
class Group {
 public:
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
  /// Leaves the sum in `mine(flat)`, and the rest unspecified.
  void reduce_scatter(const at::Tensor& flat);
  /// Fills `flat` with each rank's `mine(flat)`.
  void all_gather(const at::Tensor& flat);

  /// Cuts both tensors into runs of rows. Run i of `outgoing` goes to rank i modulo `size`, and run i of
  /// `incoming` comes from there.
  void all_to_all(const at::Tensor& outgoing, at::IntArrayRef outgoing_rows, const at::Tensor& incoming,
                  at::IntArrayRef incoming_rows);

  /// Throws SystemError if the network has failed behind a collective that was only queued.
  virtual void check_health() const {}

  /// What the calls so far make this rank send, by the ring algorithm's count. A graph's replay is not a
  /// call.
  [[nodiscard]] std::int64_t bytes_sent() const { return bytes_sent_; }

 protected:
  using Runs = std::span<const at::Tensor>;

  [[nodiscard]] int index() const { return index_; }

 private:
  friend class Groups;

  /// The group of the ranks that give the same `colour`, in their present order. Collective.
  [[nodiscard]] virtual std::unique_ptr<Group> split(int colour, int index, int size) = 0;
  virtual void run_all_to_all(Runs outgoing, Runs incoming) = 0;
  virtual void run_all_reduce(const at::Tensor& flat) = 0;
  virtual void run_reduce_scatter(const at::Tensor& flat) = 0;
  virtual void run_all_gather(const at::Tensor& flat) = 0;
  /// Tells the watchdog, at the time that the collective which comes next really begins.
  virtual void announce(Collective kind);

  void issue(Collective kind, std::int64_t bytes, const std::function<void()>& run);
  [[nodiscard]] std::int64_t bytes_of_passes(const at::Tensor& flat, int passes) const;

  int index_;
  int size_;
  std::atomic<std::int64_t> bytes_sent_ = 0;
  CollectiveLog* log_ = nullptr;
};

/// The groups that one rank belongs to.
class Groups {
 public:
  /// Collective. `ep_size` divides the size of `world`, which is null for a job of one rank.
  Groups(std::unique_ptr<Group> world, int ep_size);

  [[nodiscard]] Group& world() const { return *world_; }
  /// A run of `ep_size` ranks, which between them hold each expert once.
  [[nodiscard]] Group& expert_parallel() const { return *expert_parallel_; }
  /// The ranks that hold the same experts as this one.
  [[nodiscard]] Group& expert_replicas() const { return *expert_replicas_; }

  [[nodiscard]] std::int64_t bytes_sent() const;
  void check_health() const;
  /// `log` must outlive the last collective.
  void record_in(CollectiveLog& log) const;

 private:
  Group* subgroup(int colour, int index, int size);

  std::unique_ptr<Group> world_;
  std::vector<std::unique_ptr<Group>> smaller_;
  Group* expert_parallel_;
  Group* expert_replicas_;
};

}  // namespace dstrain::comm
