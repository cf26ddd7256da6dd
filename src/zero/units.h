#pragma once

#include <deque>
#include <memory>
#include <span>

#include "params/block.h"
#include "zero/unit.h"

namespace dstrain::zero {

/// A model's units, the buffers that they share, and what each needs as the engine walks through the blocks.
class Units {
 public:
  /// Allocates the weights, which the caller then fills. Throws InputError if an offload's disk will not do.
  Units(std::deque<params::ParamSet>& sets, std::span<const params::Block> blocks,
        const config::Config& config, comm::Device& device);

  /// Gives the units that train their gradients and moments. `state` is on the device.
  void prepare_training(int moment_count, const kernels::StepState* state);

  [[nodiscard]] auto begin() { return units_.begin(); }
  [[nodiscard]] auto end() { return units_.end(); }

  /// Backward stops here: the blocks before it are frozen.
  [[nodiscard]] std::size_t first_training_block() const { return first_training_block_; }

  /// Starts fetching all the resident weights that other ranks have updated.
  void start_gathers();
  /// Waits for the weights of block number `block`, and starts fetching the next one's: those in a ring
  /// always, and resident ones if `after_update`. Issued all at once, those gathers would hold up the first
  /// exchange of tokens between experts.
  void begin_forward(std::size_t block, bool after_update);
  void begin_backward(std::size_t block, MicroStep at);
  /// Starts reducing the gradients that no earlier block adds to.
  void end_backward(std::size_t block, MicroStep at);

  /// Their sum over all ranks is the squared norm of the step's gradient, once the side stream is joined.
  [[nodiscard]] const at::Tensor& gradient_squares() const { return squares_; }
  [[nodiscard]] std::span<Unit* const> training() const { return training_; }
  /// Completes the sweeps that offloaded units have begun. Only the last uploads outlast it.
  void finish_sweeps();

 private:
  /// The units of one block.
  struct Uses {
    std::vector<Unit*> ring;   ///< Those whose weights are in a ring.
    std::vector<Unit*> first;  ///< Those that train, if no earlier block uses them,
    std::vector<Unit*> last;   ///< and if no later one does.
  };

  [[nodiscard]] at::Tensor allocate(std::int64_t count, DType dtype) const;
  [[nodiscard]] std::vector<std::shared_ptr<Slot>> make_slots(std::span<Unit* const> units,
                                                              bool Policy::* in_ring,
                                                              DType Policy::* dtype) const;
  void start_gathers_of(std::size_t block, bool after_update);

  at::Device device_;
  std::shared_ptr<Offload> offload_;
  std::deque<Unit> units_;
  std::vector<Unit*> training_;
  std::vector<Uses> uses_;  ///< One for each block.
  std::size_t first_training_block_;
  at::Tensor squares_;
};

}  // namespace dstrain::zero
