#include "zero/schedule.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>

#include "base/scratch_file.h"
#include "params/layout.h"

namespace dstrain::zero {
namespace {

using SetKind = params::ParamSet::Kind;

/// A page of 16-bit values, as files need.
constexpr std::int64_t kSmallestPiece = ScratchFile::kAlignment / 2;
/// A block uses one slot of a pair while the side stream gathers into the other, or reduces it.
constexpr std::size_t kSlotsInPair = 2;

UnitSpec describe_unit(const params::ParamSet& set, bool is_tied, const config::Config& config,
                       const comm::Mesh& mesh) {
  const bool holds_experts = set.kind == SetKind::kExperts;
  const comm::Holders holders = holds_experts ? mesh.holders_of_experts() : mesh.holders_of_dense();
  // Running statistics, such as BatchNorm's, are whole and fp32 whatever the config says.
  const Policy policy =
      set.kind == SetKind::kStatistics ? Policy({}, set, {}, false) : Policy(config, set, holders, is_tied);
  UnitSpec unit{.set = &set,
                .sharding = policy.shards ? holders.sharding : mesh.over({}),
                .replicas = policy.shards ? holders.replicas : holders.all(),
                .policy = policy,
                .holder_count = holders.all().size() * mesh.across_workers().size(),
                .piece_size = piece_size(config.zero)};
  std::optional<params::Layout::Holding> holding;
  if (holds_experts) {
    unit.experts_held = set.params.front().expert_count() / mesh.expert_parallel().size();
    holding = {.count = unit.experts_held};
  }
  unit.size = params::Layout(set, static_cast<int>(unit.holder_count), holding).size();
  const std::int64_t shard = unit.shard_size = unit.size / unit.sharding.size();

  const Buffer state{Buffer::Use::kOptimizer, shard, DType::kFloat32, policy.optimizer_tier};
  const bool weights_are_masters = policy.weight_type == DType::kFloat32 && !policy.weights_double_buffered &&
                                   !policy.offloads() && !policy.takes_local_steps;
  if (!set.gather_only && !weights_are_masters) unit.master = state;
  if (policy.weights_double_buffered && (set.gather_only || policy.offloads() || policy.takes_local_steps))
    unit.weight_shard = {Buffer::Use::kWeights, shard, policy.weight_type, policy.weights_tier};
  if (!set.trains()) return unit;
  DS_ASSERT(!set.gather_only);
  unit.moment = state;
  unit.outer_array_count = static_cast<int>(outer_array_names(config).size());
  if (policy.gradients_double_buffered || policy.offloads())
    unit.gradient_shard = {Buffer::Use::kGradients, shard, policy.reduced_type,
                           policy.offloads() ? Tier::kCpu : Tier::kNone};
  return unit;
}

void grow_to_fit(Buffer& buffer, const Buffer& wanted) {
  if (wanted.count > buffer.count) buffer = wanted;
}

void append(std::vector<Action>& actions, Action::Kind kind, std::span<const std::size_t> indices) {
  for (const std::size_t unit : indices) actions.push_back({kind, unit});
}

}  // namespace

std::int64_t piece_size(const config::Zero& zero) {
  constexpr std::int64_t kLargest = 1 << 21;  // Enough to run a disk or a bus at full speed.
  return static_cast<std::int64_t>(
      std::bit_floor<std::uint64_t>(std::clamp(zero.sub_group_size, kSmallestPiece, kLargest)));
}

std::vector<std::string> outer_array_names(const config::Config& config) {
  if (!config.diloco) return {};
  std::vector<std::string> names = {"outer_momentum", "worker_weights"};
  if (config.diloco->bits < 32) names.emplace_back("outer_error");
  return names;
}

std::int64_t Buffer::bytes() const {
  return kernels::round_up(count * bytes_of(dtype), tier == Tier::kNvme ? ScratchFile::kAlignment : 1);
}

Schedule::Schedule(const std::deque<params::ParamSet>& sets, std::span<const params::Block> blocks,
                   const config::Config& config, const comm::Mesh& mesh, bool on_gpu)
    : first_training_block(blocks.size()), blocks_(blocks.size()) {
  std::map<const params::ParamSet*, std::vector<std::size_t>> users;
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    for (const params::ParamSet* set : blocks[block].params) {
      users[set].push_back(block);
      if (set->kind == SetKind::kExperts) blocks_[block].exchanges_tokens = mesh.expert_parallel().size() > 1;
    }
  }
  std::vector<std::vector<std::size_t>> units_by_first_block(blocks.size());
  for (const params::ParamSet& set : sets) {
    const std::vector<std::size_t>& used_by = users[&set];
    const std::size_t index = units.size();
    const UnitSpec& unit = units.emplace_back(describe_unit(set, used_by.size() > 1, config, mesh));
    units_by_first_block.at(used_by.empty() ? 0 : used_by.front()).push_back(index);
    if (unit.policy.weights_double_buffered) blocks_[used_by.at(0)].double_buffered.push_back(index);
    if (!set.trains()) continue;
    blocks_[used_by.at(0)].gradient_ends.push_back(index);
    blocks_[used_by.back()].gradient_begins.push_back(index);
    first_training_block = std::min(first_training_block, used_by.front());
  }
  assign_slots(units_by_first_block);
  size_shared_buffers(on_gpu);
}

// Each kind of unit has its own pair of slots, since one block may use dense, expert and gather-only units at
// once.
void Schedule::assign_slots(std::span<const std::vector<std::size_t>> units_by_first_block) {
  struct Turn {
    std::size_t block;
    std::size_t unit;
    std::size_t slot;
  };
  std::map<std::tuple<Buffer::Use, SetKind, bool>, std::vector<Turn>> pairs;
  const auto assign = [&](std::size_t block, std::size_t index, bool double_buffered, const Buffer& whole) {
    std::size_t slot = slots.size();
    if (double_buffered) {
      std::vector<Turn>& turns = pairs[{whole.use, units[index].set->kind, units[index].set->gather_only}];
      const bool block_has_one_set_of_each_sort = turns.empty() || turns.back().block < block;
      DS_ASSERT(block_has_one_set_of_each_sort);
      if (turns.size() >= kSlotsInPair) {
        const Turn& earlier = turns[turns.size() - kSlotsInPair];
        slot = earlier.slot;
        if (whole.use == Buffer::Use::kWeights) blocks_[earlier.block].evicted.push_back(earlier.unit);
      }
      turns.push_back({block, index, slot});
    }
    grow_to_fit(slot < slots.size() ? slots[slot] : slots.emplace_back(), whole);
    return slot;
  };
  for (std::size_t block = 0; block < units_by_first_block.size(); ++block) {
    for (const std::size_t index : units_by_first_block[block]) {
      UnitSpec& unit = units[index];
      const Policy& policy = unit.policy;
      unit.weight_slot = assign(block, index, policy.weights_double_buffered,
                                {Buffer::Use::kWeights, unit.size, policy.weight_type});
      if (unit.set->trains())
        unit.gradient_slot = assign(block, index, policy.gradients_double_buffered,
                                    {Buffer::Use::kGradients, unit.size, policy.gradient_type});
    }
  }
}

void Schedule::size_shared_buffers(bool on_gpu) {
  for (const UnitSpec& unit : units) {
    const Policy& policy = unit.policy;
    if (unit.set->trains() && policy.communication_type != policy.gradient_type)
      grow_to_fit(send_scratch, {Buffer::Use::kScratch, unit.size, policy.communication_type});
    if (unit.set->trains() && policy.gradients_double_buffered && policy.offloads())
      grow_to_fit(offload_scratch, {Buffer::Use::kScratch, unit.shard_size, policy.reduced_type});
    const std::int64_t piece = std::min(unit.piece_size, kernels::round_up(unit.shard_size, kSmallestPiece));
    if (unit.is_offloaded())
      grow_to_fit(offload.weights, {Buffer::Use::kWeights, piece, policy.weight_type, Tier::kCpu});
    if (policy.optimizer_tier == Tier::kNvme)
      grow_to_fit(offload.state, {Buffer::Use::kOptimizer, piece, DType::kFloat32, Tier::kCpu});
    if (policy.weights_tier != Tier::kNvme) continue;
    // There are upload buffers for a whole shard, so that reading a file never waits for the GPU.
    const std::int64_t read_ahead = on_gpu ? kernels::divide_up(unit.shard_size, unit.piece_size) : 1;
    offload.for_gathers = std::max(offload.for_gathers, 2 * read_ahead);
  }
}

std::vector<Buffer> Schedule::buffers(int moment_count) const {
  std::vector<Buffer> all = slots;
  all.insert(all.end(), {send_scratch, offload_scratch});
  all.insert(all.end(), OffloadBuffers::kLanes + offload.for_gathers, offload.weights);
  int swept_together = moment_count;
  for (const UnitSpec& unit : units) {
    all.insert(all.end(), {unit.weight_shard, unit.master, unit.gradient_shard});
    all.insert(all.end(), moment_count + unit.outer_array_count, unit.moment);
    swept_together = std::max(swept_together, unit.outer_array_count);
  }
  all.insert(all.end(), OffloadBuffers::kLanes * (1 + swept_together), offload.state);
  return all;
}

void Schedule::fetch_for_forward(std::vector<Action>& actions, std::size_t block, bool after_update) const {
  if (block == blocks_.size()) return;
  append(actions, Action::Kind::kGather, blocks_[block].double_buffered);
  for (const std::size_t unit : blocks_[block].gradient_ends) {
    const Policy& policy = units[unit].policy;
    if (after_update && policy.shards && !policy.weights_double_buffered)
      actions.push_back({Action::Kind::kGather, unit});
  }
}

void Schedule::fetch_for_backward(std::vector<Action>& actions, std::size_t present_block) const {
  if (present_block > first_training_block)
    append(actions, Action::Kind::kGather, blocks_[present_block - 1].evicted);
}

void Schedule::finish_gradients(std::vector<Action>& actions, std::size_t block, MicroStep at) const {
  if (block == blocks_.size()) return;
  for (const std::size_t unit : blocks_[block].gradient_ends) {
    const Policy& policy = units[unit].policy;
    const bool reduces = (at.last || policy.gradients_double_buffered) &&
                         (at.reduces_gradients || policy.shards || !policy.has_replicas);
    actions.push_back({reduces ? Action::Kind::kReduce : Action::Kind::kKeepGradient, unit});
  }
}

std::vector<Action> Schedule::before_forward(std::size_t block, bool after_update) const {
  std::vector<Action> actions;
  // Nothing is fetched ahead of the first block, because a graph may be replayed after any other work.
  if (block == 0) fetch_for_forward(actions, block, after_update);
  if (!blocks_[block].exchanges_tokens) fetch_for_forward(actions, block + 1, after_update);
  append(actions, Action::Kind::kAwaitWeights, blocks_[block].double_buffered);
  append(actions, Action::Kind::kAwaitWeights, blocks_[block].gradient_ends);
  return actions;
}

std::vector<Action> Schedule::within_forward(std::size_t block, bool after_update) const {
  std::vector<Action> actions;
  if (blocks_[block].exchanges_tokens) fetch_for_forward(actions, block + 1, after_update);
  return actions;
}

std::vector<Action> Schedule::before_backward(std::size_t block) const {
  std::vector<Action> actions;
  if (!blocks_[block].exchanges_tokens) fetch_for_backward(actions, block);
  append(actions, Action::Kind::kAwaitWeights, blocks_[block].evicted);
  append(actions, Action::Kind::kBeginGradient, blocks_[block].gradient_begins);
  return actions;
}

std::vector<Action> Schedule::within_backward(std::size_t block, MicroStep at) const {
  std::vector<Action> actions;
  if (!blocks_[block].exchanges_tokens) return actions;
  finish_gradients(actions, block + 1, at);
  fetch_for_backward(actions, block);
  return actions;
}

std::vector<Action> Schedule::after_backward(std::size_t block, MicroStep at) const {
  std::vector<Action> actions;
  if (block == first_training_block || !blocks_[block - 1].exchanges_tokens)
    finish_gradients(actions, block, at);
  return actions;
}

std::vector<Transfer> Schedule::transfers_of(Action action, MicroStep at) const {
  using enum comm::Collective;
  const UnitSpec& unit = units[action.unit];
  const Policy& policy = unit.policy;
  if (action.kind == Action::Kind::kGather && policy.shards)
    return {{kAllGather, unit.sharding, unit.size * bytes_of(policy.weight_type)}};
  std::vector<Transfer> transfers;
  if (action.kind != Action::Kind::kReduce) return transfers;
  const std::int64_t width = bytes_of(policy.communication_type);
  if (policy.shards) transfers.push_back({kReduceScatter, unit.sharding, unit.size * width});
  if (policy.has_replicas && at.sums_replicas())
    transfers.push_back({kAllReduce, unit.replicas, unit.shard_size * width});
  return transfers;
}

}  // namespace dstrain::zero
