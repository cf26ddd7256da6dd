#include "plan/estimate.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include "params/layout.h"
#include "zero/conveyor.h"
#include "zero/shard_state.h"

namespace dstrain::plan {
namespace {

using models::BlockFootprint;
using Kind = params::ParamSet::Kind;
using Tier = zero::Policy::Tier;

constexpr std::int64_t kFloat = bytes_of(DType::kFloat32);
constexpr std::size_t kRingSlots = 2;
/// What LibTorch sets aside for cuBLAS and cuBLASLt on the largest GPUs.
constexpr std::int64_t kGpuWorkspaces = std::int64_t{64} << 20U;

/// The sizes of a `zero::Unit`.
struct Unit {
  Kind kind;
  zero::Policy policy;
  std::int64_t group;
  std::int64_t size;
  bool trains;
  std::size_t first_block;

  [[nodiscard]] std::int64_t shard() const { return policy.shards ? size / group : size; }
  /// What one rank sends to gather it, or to reduce and scatter it.
  [[nodiscard]] std::int64_t one_pass(DType dtype) const {
    return size / group * (group - 1) * bytes_of(dtype);
  }
};

std::vector<Unit> units_of(const models::Model& model, const config::Config& config) {
  std::map<const params::ParamSet*, std::vector<std::size_t>> users;
  for (std::size_t block = 0; block < model.blocks.size(); ++block) {
    for (const params::ParamSet* set : model.blocks[block].params) users[set].push_back(block);
  }
  const config::Moe& moe = config.model.moe;
  std::vector<Unit> units;
  for (const params::ParamSet& set : model.param_sets) {
    const std::vector<std::size_t>& used_by = users[&set];
    const bool holds_experts = set.kind == Kind::kExperts;
    const auto group = static_cast<int>(ranks_of(config) / (holds_experts ? moe.ep_size : 1));
    std::optional<params::Layout::Holding> holding;
    if (holds_experts) holding = {.count = moe.num_experts / moe.ep_size};
    units.push_back({.kind = set.kind,
                     .policy = set.kind == Kind::kStatistics
                                   ? zero::Policy::for_statistics()
                                   : zero::Policy(config, group, used_by.size() > 1),
                     .group = group,
                     .size = params::Layout(set, group, holding).size(),
                     .trains = set.trains(),
                     .first_block = used_by.empty() ? 0 : used_by.front()});
  }
  return units;
}

/// Adds up buffers that are a unit's own, or slots of its kind's ring.
class Slots {
 public:
  void add(const Unit& unit, bool in_ring, DType dtype) {
    const std::int64_t bytes = unit.size * bytes_of(dtype);
    if (!in_ring) {
      total_ += bytes;
      return;
    }
    std::int64_t& slot = rings_[unit.kind].at(turns_[unit.kind]++ % kRingSlots);
    total_ += std::max(slot, bytes) - slot;
    slot = std::max(slot, bytes);
  }
  [[nodiscard]] std::int64_t total() const { return total_; }

 private:
  std::map<Kind, std::array<std::int64_t, kRingSlots>> rings_;
  std::map<Kind, std::size_t> turns_;
  std::int64_t total_ = 0;
};

class Estimator {
 public:
  Estimator(const config::Config& config, const Workload& workload)
      : config_(config),
        workload_(workload),
        units_(units_of(*workload.model, config)),
        moments_(optim::Optimizer(config.optimizer).moment_count()),
        shape_(workload.training_shape(config)),
        training_(trace(shape_, /*training=*/true)),
        first_training_block_(training_.size()) {
    for (const Unit& unit : units_) {
      if (unit.trains) first_training_block_ = std::min(first_training_block_, unit.first_block);
    }
  }

  [[nodiscard]] Estimate run() const {
    Estimate estimate{.on_gpu = workload_.on_gpu(),
                      .activations = activations(),
                      .buffers = workload_.on_gpu() ? kGpuWorkspaces + workload_.resident_data : inboxes(),
                      .offloaded = offload_lanes(),
                      .process = workload_.process,
                      .shared = workload_.shared,
                      .traffic = gathers() + reductions() + exchanges()};
    add_weights(estimate);
    add_gradients(estimate);
    add_optimizer(estimate);
    return estimate;
  }

 private:
  void add_weights(Estimate& estimate) const {
    Slots slots;
    for (const Unit& unit : units_) {
      const zero::Policy& policy = unit.policy;
      slots.add(unit, policy.rings_weights, policy.weights);
      // Without offload, a gather rounds the masters, and there is no shard in the working type.
      if (!policy.rings_weights || !policy.offloads()) continue;
      place(policy.weights_tier, estimate.weights, estimate.offloaded, estimate.weights_file) +=
          unit.shard() * bytes_of(policy.weights);
    }
    estimate.weights += slots.total();
  }

  void add_gradients(Estimate& estimate) const {
    Slots slots;
    std::int64_t wire = 0;
    std::int64_t landing = 0;
    for (const Unit& unit : units_) {
      if (!unit.trains) continue;
      const zero::Policy& policy = unit.policy;
      const std::int64_t reduced = unit.shard() * bytes_of(policy.reduced);
      slots.add(unit, policy.rings_gradients, policy.written);
      if (policy.wire != policy.written) wire = std::max(wire, unit.size * bytes_of(policy.wire));
      if (policy.offloads()) estimate.offloaded += reduced;
      if (policy.rings_gradients && policy.offloads()) landing = std::max(landing, reduced);
      if (policy.rings_gradients && !policy.offloads()) estimate.gradients += reduced;
    }
    estimate.gradients += slots.total();
    estimate.buffers += wire + landing;
  }

  void add_optimizer(Estimate& estimate) const {
    for (const Unit& unit : units_) {
      const zero::Policy& policy = unit.policy;
      const bool weights_are_masters =
          policy.weights == DType::kFloat32 && !policy.rings_weights && !policy.offloads();
      place(policy.optimizer_tier, estimate.optimizer, estimate.offloaded, estimate.optimizer_file) +=
          unit.shard() * kFloat * ((weights_are_masters ? 0 : 1) + (unit.trains ? moments_ : 0));
    }
  }

  static std::int64_t& place(Tier tier, std::int64_t& device, std::int64_t& host, std::int64_t& disk) {
    if (tier == Tier::kNone) return device;
    return tier == Tier::kCpu ? host : disk;
  }

  /// The buffers that offloaded pieces pass through.
  [[nodiscard]] std::int64_t offload_lanes() const {
    const config::Zero& zero = config_.zero;
    if (zero.optimizer.device == Tier::kNone) return 0;
    std::int64_t largest_shard = 0;
    for (const Unit& unit : units_) largest_shard = std::max(largest_shard, unit.shard());
    const std::int64_t weight = bytes_of(config_.precision.parameters);
    const std::int64_t lane = weight + (zero.optimizer.device == Tier::kNvme ? kFloat * (1 + moments_) : 0);
    const std::int64_t piece = std::min(zero::piece_size(zero), largest_shard);
    const std::int64_t gather_trays = 2 * weight * (workload_.on_gpu() ? largest_shard : piece);
    return piece * std::int64_t{zero::Conveyor::kLanes} * lane +
           (zero.parameters.device == Tier::kNvme ? gather_trays : 0);
  }

  /// Each MPI group receives a whole unit's worth of parts to sum.
  [[nodiscard]] std::int64_t inboxes() const {
    std::map<std::int64_t, std::int64_t> by_group;
    for (const Unit& unit : units_) {
      if (!unit.trains || !unit.policy.communicates) continue;
      by_group[unit.group] = std::max(by_group[unit.group], unit.size * bytes_of(unit.policy.wire));
    }
    std::int64_t total = 0;
    for (const auto& [group, bytes] : by_group) total += bytes;
    return total;
  }

  [[nodiscard]] std::vector<BlockFootprint> trace(const params::BatchShape& shape, bool training) const {
    models::Footprint footprint(
        {shape, config_.precision.parameters, workload_.backend, training, config_.model.dropout > 0});
    workload_.model->trace(footprint);
    DS_ASSERT(footprint.blocks().size() == workload_.model->blocks.size());
    return footprint.blocks();
  }

  [[nodiscard]] bool recomputes(std::size_t block) const {
    return config_.recomputes && block + 1 < training_.size();
  }

  /// Of the first `count` blocks, when nothing is kept for backward.
  [[nodiscard]] std::int64_t inference_peak(const params::BatchShape& shape, std::size_t count) const {
    if (shape.rows == 0) return 0;
    const std::vector<BlockFootprint> blocks = trace(shape, /*training=*/false);
    std::int64_t peak = 0;
    for (std::size_t i = 0; i < count; ++i)
      peak = std::max(peak, (i == 0 ? 0 : blocks[i - 1].output) + blocks[i].peak);
    return peak;
  }

  [[nodiscard]] std::int64_t training_peak() const {
    std::int64_t peak = inference_peak(shape_, first_training_block_);
    std::int64_t held = first_training_block_ == 0 ? 0 : training_[first_training_block_ - 1].output;
    for (std::size_t i = first_training_block_; i < training_.size(); ++i) {
      peak = std::max(peak, held + training_[i].peak);
      held += recomputes(i) ? training_[i].output + training_[i].keepsakes : training_[i].kept;
    }
    return peak;
  }

  /// A round of masters, the same rounded, and their comparison with the weights.
  [[nodiscard]] std::int64_t saving_peak() const {
    const std::int64_t largest = std::ranges::max(units_, {}, &Unit::size).size;
    return std::min(largest, zero::piece_size(config_.zero)) * 2 * kFloat;
  }

  // The final weights are tried on a training micro-batch too. A CUDA graph keeps its memory to itself.
  [[nodiscard]] std::int64_t activations() const {
    const std::int64_t afterwards =
        std::max({inference_peak(workload_.evaluation_shape(config_), training_.size()),
                  inference_peak(shape_, training_.size()), saving_peak()});
    const bool captures = workload_.on_gpu() && config_.debug.cuda_graphs && workload_.model->capturable &&
                          config_.zero.parameters.device != Tier::kNvme;
    return captures ? training_peak() + afterwards : std::max(training_peak(), afterwards);
  }

  // Backward finds the last units of each ring still in their slots.
  [[nodiscard]] std::int64_t gathers() const {
    std::map<Kind, std::size_t> later;
    std::int64_t bytes = 0;
    for (const Unit& unit : std::views::reverse(units_)) {
      if (!unit.policy.shards) continue;
      std::int64_t times = unit.trains ? 1 : 0;
      if (unit.policy.rings_weights) {
        const bool again = later[unit.kind]++ >= kRingSlots && unit.first_block >= first_training_block_;
        times = config_.batch.accumulation * (again ? 2 : 1);
      }
      bytes += times * unit.one_pass(unit.policy.weights);
    }
    return bytes;
  }

  [[nodiscard]] std::int64_t reductions() const {
    const std::int64_t totals = std::int64_t{sizeof(kernels::StepTotals)} +
                                std::int64_t{sizeof(double)} * workload_.model->tally_count;
    std::int64_t bytes = 2 * totals * (ranks_of(config_) - 1) / ranks_of(config_);
    for (const Unit& unit : units_) {
      if (!unit.trains) continue;
      const std::int64_t times = unit.policy.rings_gradients ? config_.batch.accumulation : 1;
      bytes += times * (unit.policy.shards ? 1 : 2) * unit.one_pass(unit.policy.wire);
    }
    return bytes;
  }

  [[nodiscard]] std::int64_t exchanges() const {
    std::int64_t bytes = 0;
    for (std::size_t i = 0; i < training_.size(); ++i) {
      bytes += training_[i].sent;
      if (i >= first_training_block_) bytes += training_[i].sent * (recomputes(i) ? 2 : 1);
    }
    return bytes * config_.batch.accumulation;
  }

  const config::Config& config_;
  const Workload& workload_;
  std::vector<Unit> units_;
  std::int64_t moments_;
  params::BatchShape shape_;
  std::vector<BlockFootprint> training_;
  std::size_t first_training_block_;
};

}  // namespace

Estimate estimate(const config::Config& config, const Workload& workload) {
  return Estimator(config, workload).run();
}

}  // namespace dstrain::plan
