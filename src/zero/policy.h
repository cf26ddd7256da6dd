#pragma once

#include "config/config.h"
#include "fp16/precision.h"

namespace dstrain::zero {

/// A block uses one slot of a ring while the side stream gathers into the other, or reduces it.
inline constexpr std::size_t kRingSlots = 2;

/// All that a ZeRO stage and offload decide: where buffers live, and of which type. Nothing else looks at
/// them.
///
///   stage   master, moments   whole gradient   whole weights   reduction
///   0       whole             resident         resident        all-reduce, in the last micro-batch
///   1       shard             resident         resident        reduce-scatter, in the last micro-batch
///   2       shard             a ring slot      resident        reduce-scatter, in every micro-batch
///   3       shard             a ring slot      a ring slot     reduce-scatter, in every micro-batch
///
/// In a group of one the shard is the buffer and the collectives vanish, so every stage is stage 0, unless
/// offload gives a ring somewhere to empty into. A tied unit is in use from the first block to the last, so
/// it stays out of the rings: its stages 2 and 3 are 1.
struct Policy {
  using Tier = config::Offload::Device;

  Policy(const config::Config& config, int group_size, bool is_tied)
      : communicates(group_size > 1 || config.debug.force_collectives),
        shards(communicates && config.zero.stage >= 1),
        optimizer_tier(config.zero.optimizer.device),
        weights_tier(is_tied ? Tier::kNone : config.zero.parameters.device),
        rings_gradients(config.zero.stage >= 2 && !is_tied && (communicates || offloads())),
        rings_weights(config.zero.stage == 3 && !is_tied && (communicates || weights_tier != Tier::kNone)),
        weights_drift(communicates && config.optimizer.type == config::Optimizer::Type::kZeroOneAdam),
        poisons(config.debug.poison_buffers),
        weights(config.precision.parameters),
        written(
            fp16::written_gradient_type(config.precision, config.batch.accumulation > 1 && !rings_gradients)),
        wire(communicates ? config.precision.communication : written),
        reduced(rings_gradients ? fp16::reduced_gradient_type(config.precision, config.batch.accumulation > 1)
                                : written) {}

  /// For a model's own statistics, which are whole and fp32 whatever the config says.
  static Policy for_statistics() { return {config::Config{}, 1, false}; }

  [[nodiscard]] bool offloads() const { return optimizer_tier != Tier::kNone; }

  bool communicates;
  bool shards;
  Tier optimizer_tier;  ///< Of the masters and the moments. With any offload the reduced gradient is on the
                        ///< host.
  Tier weights_tier;    ///< Of this rank's part of the working weights.
  bool rings_gradients;
  bool rings_weights;
  bool weights_drift;  ///< Each rank's working weights run ahead of the masters, so even fp32 keeps both.
  bool poisons;        ///< Fill with NaN whatever should not be read before it is written again.
  DType weights;
  DType written;  ///< Gradients as backward writes them,
  DType wire;     ///< as they travel,
  DType reduced;  ///< and as the optimizer reads them.
};

}  // namespace dstrain::zero
