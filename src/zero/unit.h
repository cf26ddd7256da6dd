#pragma once

#include <memory>
#include <span>
#include <vector>

#include "params/layout.h"
#include "zero/partition.h"
#include "zero/shard_state.h"

namespace dstrain::zero {

class Offload;

/// The memory of one of `Schedule::slots`.
struct Slot {
  at::Tensor memory;
  comm::Ticket last_use{};  ///< By the side stream.
};

/// A set of parameters in one flat buffer, which a group of ranks trains together: the tensors of a
/// `UnitSpec`.
class Unit {
 public:
  /// Allocates the masters and binds each `Param::value`. `offload` is null if the config has none.
  Unit(params::ParamSet& set, const UnitSpec& spec, Slot& weights, Offload* offload, comm::Device& device);

  [[nodiscard]] const params::ParamSet& set() const { return *set_; }
  [[nodiscard]] const UnitSpec& spec() const { return *spec_; }
  [[nodiscard]] const Policy& policy() const { return spec_->policy; }
  [[nodiscard]] std::int64_t size() const { return spec_->size; }
  [[nodiscard]] bool trains() const { return set_->trains(); }
  [[nodiscard]] const Partition& partition() const { return partition_; }
  /// The ranks of this worker that have the same shard.
  [[nodiscard]] comm::Group& replicas() const { return *replicas_; }
  [[nodiscard]] const params::Layout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t chunk_count() const { return std::ssize(chunks_of({0, spec_->shard_size})); }

  /// What a unit that trains shares with the others.
  struct SharedBuffers {
    Slot* gradients = nullptr;
    at::Tensor send_scratch;  ///< As in `Schedule`.
    at::Tensor offload_scratch;
    at::Tensor squares;  ///< `chunk_count` doubles that receive this rank's terms of the squared norm.
    const kernels::StepState* state = nullptr;
  };
  /// Allocates the moments and binds each `Param::grad`.
  void prepare_training(SharedBuffers shared, int moment_count);

  /// Carries out one action. On a GPU without offload, it never blocks the CPU.
  void run(Action::Kind action, MicroStep at);

  /// As in `ShardState`. The side stream must have been joined.
  void sweep(const ShardState::Work& work, bool moves_weights, Arrays arrays = Arrays::kMoments) {
    state_->sweep(work, moves_weights, arrays);
  }
  [[nodiscard]] at::Tensor read(std::size_t array, Piece piece) const { return state_->read(array, piece); }
  [[nodiscard]] const optim::Shard* shard_on_device() const { return state_->on_device(); }
  /// If double-buffered, they are this unit's only while a block uses it.
  [[nodiscard]] at::Tensor whole_weights() const { return weights_->memory.narrow(0, 0, size()); }

  /// Has `filler` write this rank's weights in fp32, a range of one tensor at a time. All ranks then gather.
  void fill(const std::function<void(const params::Segment&, const at::Tensor& values)>& filler);

  /// Shows every rank all the master weights, those of other ranks' experts too, a few at a time and in no
  /// set order. Persistent weights must have been gathered, and are checked against the masters. Collective.
  void visit_masters(
      const std::function<void(const params::Segment&, std::span<const float> values)>& visitor);

 private:
  friend class CheckpointSlice;

  [[nodiscard]] at::Tensor whole_gradient() const { return shared_.gradients->memory.narrow(0, 0, size()); }
  [[nodiscard]] std::vector<params::Segment> segments_of(Piece piece) const;
  [[nodiscard]] std::vector<kernels::Chunk> chunks_of(Piece piece) const;
  void start_gather();
  void start_reduction(MicroStep at);
  void check_weights(Piece piece, const at::Tensor& masters) const;

  params::ParamSet* set_;
  const UnitSpec* spec_;
  comm::Device* device_;
  Partition partition_;
  comm::Group* replicas_;
  params::Layout layout_;
  Slot* weights_;
  std::shared_ptr<ShardState> state_;
  SharedBuffers shared_;
  optim::Shard reduced_;      ///< Only its chunks and its gradient, on the device.
  at::Tensor host_gradient_;  ///< Where offload copies that gradient to.
};

}  // namespace dstrain::zero
