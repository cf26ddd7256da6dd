#pragma once

#include "kernels/launch.h"

/// DiLoCo's outer step: each worker packs how far it has moved from the shared weights, the owner of each
/// part merges the messages of all workers, and every worker applies the result.
///
/// Counts are multiples of `kChangeBlock`. No multiply is fused with an add, so that workers on unlike
/// devices keep the same shared weights. A change of 0 stays 0, so padding and frozen tensors never move.
namespace dstrain::kernels {

/// Elements that share a scale. Parameters and shards start at multiples of it, so a block holds the same
/// elements in every layout.
inline constexpr int kChangeBlock = 128;

/// A message of changes, block after block. At 32 bits a block is its floats. Otherwise it is a whole number
/// for each element, from -L to L with L = 2^(bits - 1) - 1 and stored plus L, and then their scale in bf16:
/// the largest magnitude over L + 1/2, rounded up.
struct Changes {
  std::uint16_t* words;
  int bits;  ///< 2, 4, 8, 16 or 32.

  [[nodiscard]] constexpr std::int64_t words_for(std::int64_t count) const {
    return count / kChangeBlock * (kChangeBlock * bits / 16 + (bits < 32 ? 1 : 0));
  }
  /// The same message from element `first` on.
  [[nodiscard]] constexpr Changes from(std::int64_t first) const { return {words + words_for(first), bits}; }
};

/// Packs shared - own + error, and leaves in `error` what the message lacks. A change that is not finite
/// counts as 0.
struct PackChanges {
  std::int64_t count;
  const float* shared;
  const float* own;
  float* error;  ///< Null at 32 bits.
  Changes out;
};
DS_KERNEL(PackChanges);

/// Packs the mean of the workers' messages plus `error`, and leaves there what `out` lacks.
struct MergeChanges {
  std::int64_t count;
  Changes in;  ///< `count` elements of each worker in turn.
  int workers;
  float* error;  ///< Null at 32 bits.
  Changes out;   ///< May be one of those of `in`.
};
DS_KERNEL(MergeChanges);

struct OuterRule {
  float lr;
  float momentum;
  float kept;  ///< The share of its own weights that a worker keeps.
};

/// With D the mean change: v = momentum v + D; shared -= lr (D + momentum v); and then
/// own = kept own + (1 - kept) shared.
struct OuterStep {
  std::int64_t count;
  Changes mean;
  OuterRule rule;
  float* velocity;  ///< Null for a step without momentum.
  float* shared;
  float* own;
  Buffer weight;  ///< Receives `own`, rounded. No data when that is the working weight.
};
DS_KERNEL(OuterStep);

/// Swaps `master` and `other`, and rounds the new masters into `weight`, if that has data.
struct SwapWeights {
  std::int64_t count;
  float* master;
  float* other;
  Buffer weight;
};
DS_KERNEL(SwapWeights);

}  // namespace dstrain::kernels
