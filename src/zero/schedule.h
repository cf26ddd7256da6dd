#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/collective.h"
#include "comm/mesh.h"
#include "fp16/precision.h"
#include "params/block.h"

/// ZeRO as data: every buffer that a rank allocates, and the order of its gathers and reductions. `Units`
/// allocates from it and runs it, and src/plan adds it up. It holds no tensors and is the same on every rank.
namespace dstrain::zero {

/// The most elements of a shard that move at once, to or from the host or a file.
std::int64_t piece_size(const config::Zero& zero);

/// Where something is offloaded to. With `kNone` it stays on the device that computes.
using Tier = config::Offload::Device;

/// What the ZeRO stage and offload mean for one unit: where its buffers live, and their types.
///
///   stage   master, moments   whole gradient    whole weights     reduction
///   0       whole             persistent        persistent        all-reduce, in the last micro-batch
///   1       shard             persistent        persistent        reduce-scatter, in the last micro-batch
///   2       shard             double-buffered   persistent        reduce-scatter, in every micro-batch
///   3       shard             double-buffered   double-buffered   reduce-scatter, in every micro-batch
///
/// Double-buffered units take turns in a pair of slots. On one rank every stage is stage 0, unless the shard
/// is offloaded. A tied unit is in use from the first block to the last, so it stays at stage 1. A
/// *gather-only* unit never trains, like LoRA's base: it has weights, but no gradient, master or moments.
///
/// Under hybrid sharding each shard has replicas in other groups of ranks. The last micro-batch all-reduces
/// its gradient over those, after the reduce-scatter. Stage 0 is that case with groups of one.
struct Policy {
  Policy(const config::Config& config, const params::ParamSet& set, const comm::Holders& holders,
         bool is_tied)
      : shards(config.zero.stage >= 1 && (holders.sharding.size() > 1 || config.debug.force_collectives)),
        has_replicas((shards ? holders.replicas : holders.all()).size() > 1 ||
                     (config.debug.force_collectives && (!shards || config.zero.group_size > 0))),
        optimizer_tier(set.gather_only ? Tier::kNone : config.zero.optimizer.device),
        weights_tier(is_tied ? Tier::kNone : config.zero.parameters.device),
        gradients_double_buffered(config.zero.stage >= 2 && !is_tied && (shards || offloads())),
        weights_double_buffered(config.zero.stage == 3 && !is_tied &&
                                (shards || weights_tier != Tier::kNone)),
        takes_local_steps(has_replicas && config.optimizer.type == config::Optimizer::Type::kZeroOneAdam),
        poisons(config.debug.poison_buffers),
        weight_type(config.precision.parameters),
        gradient_type(fp16::written_gradient_type(
            config.precision, config.batch.accumulation > 1 && !gradients_double_buffered)),
        communication_type(communicates() ? config.precision.communication : gradient_type),
        reduced_type(gradients_double_buffered
                         ? fp16::reduced_gradient_type(config.precision, config.batch.accumulation > 1)
                         : gradient_type) {}

  [[nodiscard]] bool offloads() const { return optimizer_tier != Tier::kNone; }
  [[nodiscard]] bool communicates() const { return shards || has_replicas; }

  bool shards;
  bool has_replicas;    ///< Whether other ranks of the worker update the same elements.
  Tier optimizer_tier;  ///< Of masters and moments. If they are offloaded, the reduced gradient is on the
                        ///< host.
  Tier weights_tier;    ///< Of this rank's shard of the working weights.
  bool gradients_double_buffered;
  bool weights_double_buffered;
  bool takes_local_steps;  ///< 0/1 Adam: each rank updates its own working weights between exchanges.
  bool poisons;            ///< Fill with NaN whatever should not be read before it is written again.
  DType weight_type;
  DType gradient_type;       ///< Of gradients as backward writes them,
  DType communication_type;  ///< as they are sent,
  DType reduced_type;        ///< and as the optimizer reads them.
};

/// DiLoCo's fp32 arrays, which are sharded and offloaded as the optimizer's moments are.
enum OuterArray : std::uint8_t {
  kOuterMomentum,  ///< The same in all workers.
  kOtherWeights,   ///< The shared weights while the masters are the worker's own, and the other way round.
  kOuterError,     ///< What quantisation has left out of the worker's messages. None at 32 bits.
};
/// Those that the config has, as checkpoints name them.
std::vector<std::string> outer_array_names(const config::Config& config);

/// One flat allocation that lasts the whole run. With a `count` of 0 there is none.
struct Buffer {
  enum class Use : std::uint8_t { kWeights, kGradients, kOptimizer, kScratch };

  Use use = Use::kScratch;
  std::int64_t count = 0;
  DType dtype = DType::kFloat32;
  Tier tier = Tier::kNone;

  /// In a file it takes whole pages.
  [[nodiscard]] std::int64_t bytes() const;
};

/// The sizes and buffers of one unit: a set of parameters in one flat buffer, which a group of ranks uses.
struct UnitSpec {
  const params::ParamSet* set;
  comm::RankGroup sharding;  ///< The ranks that share out its elements. One, unless the policy shards.
  comm::RankGroup replicas;  ///< The ranks of a worker that have the same elements.
  Policy policy;
  std::int64_t experts_held = 0;  ///< By one rank. 0 unless it is a set of experts.
  std::int64_t holder_count = 1;  ///< The ranks of all workers that have it. It cuts into that many parts.
  std::int64_t size = 0;          ///< Elements, with padding.
  std::int64_t shard_size = 0;
  std::int64_t piece_size = 0;
  std::size_t weight_slot = 0;    ///< The index in `Schedule::slots` of its whole weights,
  std::size_t gradient_slot = 0;  ///< and if it trains, of its whole gradient.

  // What a rank keeps for its shard, besides the slots.
  Buffer weight_shard;  ///< At stage 3, unless gathers can cast masters that are on the device.
  Buffer master;  ///< None in a gather-only unit, or where persistent fp32 weights are their own master.
  Buffer moment;  ///< Each of the optimizer's, and each of DiLoCo's arrays.
  int outer_array_count = 0;
  Buffer gradient_shard;  ///< The reduced gradient, unless it stays in the slot.

  [[nodiscard]] bool is_offloaded() const { return policy.offloads() || policy.weights_tier != Tier::kNone; }
  /// The ranks that divide whole-unit work among them: those that shard it, or else its replicas.
  [[nodiscard]] const comm::RankGroup& group() const { return policy.shards ? sharding : replicas; }
};

/// Where a micro-batch falls in its step.
struct MicroStep {
  bool first = true;
  bool last = true;
  /// False in the steps in which a compressed optimizer sends signs to the replicas instead.
  bool reduces_gradients = true;

  /// Whether the gradient is now complete, and is to be summed over the replicas.
  [[nodiscard]] bool sums_replicas() const { return last && reduces_gradients; }
};

/// Something that is done for one unit between two blocks, or within one.
struct Action {
  enum class Kind : std::uint8_t {
    kGather,         ///< Starts filling its weight slot, on the side stream.
    kAwaitWeights,   ///< Makes the main stream wait for that.
    kBeginGradient,  ///< Makes the main stream wait until its gradient slot is free.
    kReduce,         ///< Starts reducing the finished gradient, on the side stream.
    kKeepGradient,   ///< Leaves the finished gradient unreduced: to be added to, or for a compressed
                     ///< optimizer.
  };

  Kind kind;
  std::size_t unit;
};

/// A collective over a buffer of `bytes`, the rank's own part included.
struct Transfer {
  comm::Collective kind;
  comm::RankGroup group;
  std::int64_t bytes;

  /// By each rank, as a ring algorithm counts them.
  [[nodiscard]] std::int64_t bytes_sent() const {
    return (kind == comm::Collective::kAllReduce ? 2 : 1) * bytes * (group.size() - 1) / group.size();
  }
};

struct Schedule {
  /// The buffers that offloaded pieces pass through: see `Offload`.
  struct OffloadBuffers {
    static constexpr std::size_t kLanes =
        3;  ///< One piece is read while one is worked on and one is written.

    Buffer weights;  ///< One for each lane, and `for_gathers` more.
    Buffer state;    ///< In each lane, one for the master and for each moment, if those are in a file.
    std::int64_t for_gathers = 0;
  };

  /// `sets` must outlive it.
  Schedule(const std::deque<params::ParamSet>& sets, std::span<const params::Block> blocks,
           const config::Config& config, const comm::Mesh& mesh, bool on_gpu);

  std::vector<UnitSpec> units;  ///< One for each set, in their order.
  /// The buffers for whole weights and whole gradients. Each is one unit's own, or one of a double-buffered
  /// pair. A unit's slot never changes, so a CUDA graph can hold its address.
  std::vector<Buffer> slots;
  // Reductions take turns on the side stream, so one of each kind of scratch serves all units.
  Buffer send_scratch;     ///< For a gradient that is sent in another type than it is written in.
  Buffer offload_scratch;  ///< For a reduced gradient on its way from a slot to the host.
  OffloadBuffers offload;
  std::size_t first_training_block;  ///< Backward stops here: the blocks before it are frozen.

  /// Every buffer above and in `units`, as many times as training allocates it.
  [[nodiscard]] std::vector<Buffer> buffers(int moment_count) const;

  // The side stream runs collectives in the order of issue. A block that exchanges tokens with other ranks
  // cannot go on without its all-to-alls, so what would be queued just before it is queued within it instead,
  // behind them.

  /// Fetches the next block's weights, and waits for this one's. Persistent ones are fetched only
  /// `after_update`, and also block by block: all at once, they would hold up the first exchange of tokens
  /// between experts.
  [[nodiscard]] std::vector<Action> before_forward(std::size_t block, bool after_update) const;
  /// Behind the all-to-alls that take tokens to the experts. It cannot wait for those that bring them back,
  /// because the next block follows them at once.
  [[nodiscard]] std::vector<Action> within_forward(std::size_t block, bool after_update) const;
  /// Fetches the weights of the block before, unless their slot still has them from forward.
  [[nodiscard]] std::vector<Action> before_backward(std::size_t block) const;
  /// Behind the block's last all-to-all.
  [[nodiscard]] std::vector<Action> within_backward(std::size_t block, MicroStep at) const;
  /// Finishes the gradients that no earlier block adds to.
  [[nodiscard]] std::vector<Action> after_backward(std::size_t block, MicroStep at) const;
  /// The collectives that `action` issues.
  [[nodiscard]] std::vector<Transfer> transfers_of(Action action, MicroStep at) const;

 private:
  /// The units of one block, by index.
  struct BlockUnits {
    std::vector<std::size_t> double_buffered;  ///< Those whose weights are double-buffered.
    std::vector<std::size_t> evicted;          ///< Of those, the ones whose slot a later block takes.
    std::vector<std::size_t>
        gradient_ends;  ///< Those whose gradient is complete after this block's backward.
    std::vector<std::size_t> gradient_begins;  ///< Those whose gradient this block is the first to write.
    bool exchanges_tokens = false;
  };

  void fetch_for_forward(std::vector<Action>& actions, std::size_t block, bool after_update) const;
  void fetch_for_backward(std::vector<Action>& actions, std::size_t present_block) const;
  void finish_gradients(std::vector<Action>& actions, std::size_t block, MicroStep at) const;

  void assign_slots(std::span<const std::vector<std::size_t>> units_by_first_block);
  void size_shared_buffers(bool on_gpu);

  std::vector<BlockUnits> blocks_;
};

}  // namespace dstrain::zero
