#pragma once

#include <deque>
#include <memory>
#include <span>

#include "zero/unit.h"

namespace dstrain::zero {

/// A model's units on one rank. It allocates what their `Schedule` lists, and carries out its actions as the
/// engine walks through the blocks.
class Units {
 public:
  /// Allocates the weights, which the caller then fills. Throws InputError if an offload's disk will not do.
  Units(std::deque<params::ParamSet>& sets, std::span<const params::Block> blocks,
        const config::Config& config, comm::Device& device);

  /// Gives the units that train their gradients and moments. `state` is on the device.
  void prepare_training(int moment_count, const kernels::StepState* state);

  [[nodiscard]] const Schedule& schedule() const { return schedule_; }
  [[nodiscard]] auto begin() { return units_.begin(); }
  [[nodiscard]] auto end() { return units_.end(); }
  [[nodiscard]] std::span<Unit* const> training() const { return training_; }
  /// Those that a checkpoint holds: all but the gather-only ones.
  [[nodiscard]] std::span<Unit* const> checkpointed() const { return checkpointed_; }

  /// Starts fetching all the persistent weights that other ranks have filled or updated. Gather-only ones
  /// never change, so only the first call fetches them.
  void start_gathers();

  // As in `Schedule`.
  [[nodiscard]] std::size_t first_training_block() const { return schedule_.first_training_block; }
  void begin_forward(std::size_t block, bool after_update);
  void begin_backward(std::size_t block, MicroStep at);
  void end_backward(std::size_t block, MicroStep at);
  /// Carries out the actions that belong within the present block. If this is not called, they follow it.
  void run_held_back();

  /// Their sum over all ranks is the squared norm of the step's gradient, once the side stream is joined.
  [[nodiscard]] const at::Tensor& gradient_squares() const { return squares_; }
  /// Waits for the work that offloaded units have begun. Their last copies to the device may still be in
  /// flight.
  void finish_sweeps();

 private:
  void allocate_slots(Buffer::Use use);
  void run(std::span<const Action> actions, MicroStep at);

  comm::Device* device_;
  const Schedule schedule_;
  std::vector<Slot> slots_;
  std::shared_ptr<Offload> offload_;
  std::deque<Unit> units_;
  std::vector<Unit*> training_;
  std::vector<Unit*> checkpointed_;
  at::Tensor squares_;
  std::vector<Action> held_back_;
  MicroStep held_back_at_;
  bool has_gathered_ = false;
};

}  // namespace dstrain::zero
