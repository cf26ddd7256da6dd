#include "zero/units.h"

#include <algorithm>
#include <map>

#include "comm/tensors.h"
#include "zero/offload.h"

namespace dstrain::zero {

Units::Units(std::deque<params::ParamSet>& sets, std::span<const params::Block> blocks,
             const config::Config& config, comm::Device& device)
    : device_(device.torch_device()), uses_(blocks.size()), first_training_block_(blocks.size()) {
  if (config.zero.optimizer.device != Policy::Tier::kNone)
    offload_ = std::make_shared<Offload>(config, device);
  std::map<const params::ParamSet*, std::vector<std::size_t>> users;
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    for (const params::ParamSet* set : blocks[block].params) users[set].push_back(block);
  }
  std::vector<Unit*> all;
  for (params::ParamSet& set : sets) {
    const std::vector<std::size_t>& used_by = users[&set];
    Unit* unit = all.emplace_back(&units_.emplace_back(set, used_by.size() > 1, config, device));
    if (unit->policy().rings_weights) uses_[used_by.at(0)].ring.push_back(unit);
    if (!unit->trains()) continue;
    training_.push_back(unit);
    uses_[used_by.at(0)].first.push_back(unit);
    uses_[used_by.back()].last.push_back(unit);
    first_training_block_ = std::min(first_training_block_, used_by.front());
  }
  const std::vector<std::shared_ptr<Slot>> slots = make_slots(all, &Policy::rings_weights, &Policy::weights);
  for (std::size_t i = 0; i < all.size(); ++i) all[i]->prepare_weights(slots[i], offload_.get());
}

void Units::prepare_training(int moment_count, const kernels::StepState* state) {
  // Reductions take turns on the side stream, so one of each kind of scratch serves them all.
  at::Tensor wire;
  at::Tensor landing;
  const auto widen = [&](at::Tensor& scratch, std::int64_t count, DType dtype) {
    if (scratch.defined() && scratch.numel() >= count) return;
    scratch.reset();
    scratch = allocate(count, dtype);
  };
  std::int64_t chunks = 0;
  for (const Unit* unit : training_) {
    const Policy& policy = unit->policy();
    if (policy.wire != policy.written) widen(wire, unit->size(), policy.wire);
    if (policy.rings_gradients && policy.offloads()) widen(landing, unit->shard_size(), policy.reduced);
    chunks += unit->chunk_count();
  }
  const std::vector<std::shared_ptr<Slot>> slots =
      make_slots(training_, &Policy::rings_gradients, &Policy::written);
  squares_ = at::zeros({chunks}, at::dtype(at::kDouble).device(device_));
  std::int64_t first_chunk = 0;
  for (std::size_t i = 0; i < training_.size(); ++i) {
    const at::Tensor squares = squares_.narrow(0, first_chunk, training_[i]->chunk_count());
    training_[i]->prepare_training({slots[i], wire, landing, squares, state}, moment_count);
    first_chunk += squares.numel();
  }
}

// A unit always has the same slot, so addresses are fixed, as a CUDA graph needs. Dense and expert units have
// a ring each, because one block uses both.
std::vector<std::shared_ptr<Slot>> Units::make_slots(std::span<Unit* const> units, bool Policy::* in_ring,
                                                     DType Policy::* dtype) const {
  std::vector<std::shared_ptr<Slot>> slots;
  std::map<params::ParamSet::Kind, std::vector<std::shared_ptr<Slot>>> turns;
  std::map<const Slot*, std::int64_t> sizes;
  for (const Unit* unit : units) {
    auto slot = std::make_shared<Slot>();
    if (unit->policy().*in_ring) {
      auto& earlier = turns[unit->set().kind];
      if (earlier.size() >= kRingSlots) slot = earlier[earlier.size() - kRingSlots];
      earlier.push_back(slot);
    }
    sizes[slot.get()] = std::max(sizes[slot.get()], unit->size());
    slots.push_back(slot);
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    at::Tensor& memory = slots[i]->memory;
    if (!memory.defined()) memory = allocate(sizes[slots[i].get()], units[i]->policy().*dtype);
  }
  return slots;
}

at::Tensor Units::allocate(std::int64_t count, DType dtype) const {
  return at::zeros({count}, at::dtype(scalar_type(dtype)).device(device_));
}

void Units::start_gathers() {
  for (Unit& unit : units_) {
    if (!unit.policy().rings_weights) unit.start_gather();
  }
}

void Units::start_gathers_of(std::size_t block, bool after_update) {
  for (Unit* unit : uses_[block].ring) unit->start_gather();
  for (Unit* unit : uses_[block].first) {
    if (after_update) unit->start_gather();
  }
}

void Units::begin_forward(std::size_t block, bool after_update) {
  if (block == 0) {
    // What the host remembers of the slots says nothing about the moment at which a graph is replayed.
    for (Unit& unit : units_) unit.forget_slot();
    start_gathers_of(0, after_update);
  }
  if (block + 1 < uses_.size()) start_gathers_of(block + 1, after_update);
  for (Unit* unit : uses_[block].ring) unit->await_weights();
  for (Unit* unit : uses_[block].first) unit->await_weights();
}

// The last block's weights are still there from forward, and each block fetches those of the one before.
void Units::begin_backward(std::size_t block, MicroStep at) {
  if (block > first_training_block_) start_gathers_of(block - 1, /*after_update=*/false);
  for (Unit* unit : uses_[block].ring) unit->await_weights();
  for (Unit* unit : uses_[block].last) unit->begin_backward(at);
}

void Units::end_backward(std::size_t block, MicroStep at) {
  for (Unit* unit : uses_[block].first) unit->end_backward(at);
}

void Units::finish_sweeps() {
  if (offload_) offload_->finish();
}

}  // namespace dstrain::zero
