#include "plan/allocator.h"

#include <algorithm>

namespace dstrain::plan {
namespace {

// From c10/core/AllocatorConfig.h. Small tensors share segments of their own, those of middle size share
// segments of 20 MiB, and a large one gets a segment to itself.
constexpr std::int64_t kMiB = std::int64_t{1} << 20U;
constexpr std::int64_t kLargestSmall = kMiB;
constexpr std::int64_t kSmallestLarge = 10 * kMiB;
constexpr std::int64_t kSharedSegment = 20 * kMiB;
constexpr std::int64_t kLargeRounding = 2 * kMiB;

/// Rounding costs the transformers 1 to 9% of their activations on the simulator.
constexpr std::int64_t kRoundingPercent = 8;
/// A layer keeps about this many tensors of the model's width.
constexpr std::int64_t kNarrowTensorsInBlock = 6;

/// Where blocks grow towards the input, as a ResNet's do, the segments that backward frees are too small for
/// the blocks that it comes to next. Each larger size then needs new ones for its gradients. Under
/// recomputation the largest block works in the segments that it left in forward, and the outputs that are
/// kept split about a quarter of any block's segments too finely for it.
std::int64_t with_fragmentation(const Anatomy& anatomy, std::int64_t peak) {
  const std::vector<models::BlockFootprint>& blocks = anatomy.blocks;
  std::int64_t outputs = 0;
  std::int64_t largest_peak = 0;
  std::int64_t gradients = 0;
  std::int64_t largest_output = 0;
  for (std::size_t i = blocks.size() - 1; i-- > anatomy.first_training_block;) {
    outputs += blocks[i].output;
    if (largest_output > 0 && blocks[i].output > largest_output) {
      gradients += blocks[i].peak - blocks[i].kept;
      largest_peak = std::max(largest_peak, blocks[i].peak);
    }
    largest_output = std::max(largest_output, blocks[i].output);
  }
  if (!anatomy.config.recomputes) return peak + gradients;
  return std::max(peak + blocks[blocks.size() / 2].kept / 4, outputs + largest_peak);
}

/// A graph for a short micro-batch has small tensors, which cannot use the largest graph's segments.
std::int64_t for_short_batches(const Anatomy& anatomy, std::int64_t peak) {
  if (!anatomy.shape.ragged) return 0;
  const std::int64_t tensors =
      std::ssize(anatomy.blocks) * (anatomy.config.recomputes ? 1 : kNarrowTensorsInBlock);
  return std::min(tensors * kLargestSmall, peak / 4);
}

}  // namespace

std::int64_t rounding_of_buffer(std::int64_t bytes) {
  if (bytes <= kLargestSmall) return 0;
  if (bytes < kSmallestLarge) return kSharedSegment % bytes / (kSharedSegment / bytes);
  return kernels::round_up(bytes, kLargeRounding) - bytes;
}

std::int64_t reserved_for_activations(const Anatomy& anatomy, std::int64_t peak) {
  return with_fragmentation(anatomy, peak) + peak / 100 * kRoundingPercent + for_short_batches(anatomy, peak);
}

}  // namespace dstrain::plan
