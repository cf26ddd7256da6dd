#include "plan/estimate.h"

#include <algorithm>
#include <map>
#include <span>

#include "compress/fragments.h"
#include "engine/graph_cache.h"
#include "kernels/signs.h"
#include "optim/optimizer.h"
#include "params/layout.h"

namespace dstrain::plan {
namespace {

using nn::BlockFootprint;
using zero::UnitSpec;

constexpr std::int64_t kFloat = bytes_of(DType::kFloat32);
/// What LibTorch sets aside for cuBLAS and cuBLASLt on the largest GPUs.
constexpr std::int64_t kGpuWorkspaces = std::int64_t{64} << 20U;

// LibTorch's CUDA allocator takes memory in segments, which it can split but never join. Small tensors share
// segments of their own, those of middle size share segments of 20 MiB, and a large one gets a segment to
// itself. The sizes are from c10/core/AllocatorConfig.h.
constexpr std::int64_t kMiB = std::int64_t{1} << 20U;
constexpr std::int64_t kLargestSmall = kMiB;
constexpr std::int64_t kSmallestLarge = 10 * kMiB;
constexpr std::int64_t kSharedSegment = 20 * kMiB;
constexpr std::int64_t kLargeRounding = 2 * kMiB;
/// Rounding costs the transformers 1 to 9% of their activations on the simulator.
constexpr std::int64_t kRoundingPercent = 8;
/// A layer keeps about this many tensors of the model's width.
constexpr std::int64_t kNarrowTensorsInBlock = 6;

/// The peak of the first `count` blocks, when nothing is kept for backward.
std::int64_t inference_peak(const PlannedJob& job, const params::BatchShape& shape, std::size_t count) {
  if (shape.rows == 0) return 0;
  const std::vector<BlockFootprint> blocks = job.footprints(shape, /*training=*/false);
  std::int64_t peak = 0;
  for (std::size_t i = 0; i < count; ++i)
    peak = std::max(peak, (i == 0 ? 0 : blocks[i - 1].output) + blocks[i].peak);
  return peak;
}

/// Muon's peak: a Newton-Schulz round holds two matrices and two of their Gram matrices, in fp32 at most.
std::int64_t update_peak(const PlannedJob& job) {
  if (optim::Optimizer(job.config.optimizer).scope() != optim::Optimizer::Scope::kWholeMatrices) return 0;
  std::int64_t values = 0;
  for (const zero::UnitSpec& unit : job.schedule.units) {
    for (const params::TensorSpec* matrix : trained_matrices(unit)) {
      const std::int64_t side = std::min(matrix->shape.front(), matrix->count() / matrix->shape.front());
      values = std::max(values, 2 * (matrix->count() + side * side));
    }
  }
  return values * kFloat;
}

std::int64_t training_peak(const PlannedJob& job) {
  const std::vector<BlockFootprint>& blocks = job.blocks;
  const std::size_t first = job.schedule.first_training_block;
  std::int64_t peak = std::max(inference_peak(job, job.shape, first), update_peak(job));
  std::int64_t held = first == 0 ? 0 : blocks[first - 1].output;
  for (std::size_t i = first; i < blocks.size(); ++i) {
    peak = std::max(peak, held + blocks[i].peak);
    held += job.recomputes(i) ? blocks[i].output + blocks[i].recompute_cache : blocks[i].kept;
  }
  return peak;
}

/// Saving holds a piece of the masters, the same rounded, and their comparison with the weights.
std::int64_t saving_peak(const PlannedJob& job) {
  const zero::UnitSpec& largest = *std::ranges::max_element(job.schedule.units, {}, &zero::UnitSpec::size);
  return std::min(largest.size, largest.piece_size) * 2 * kFloat;
}

/// Adds the segments that cannot be reused. Where blocks grow towards the input, as a ResNet's do, those that
/// backward frees are too small for the blocks that it comes to next, so each larger size needs new ones for
/// its gradients. Under recomputation the largest block works in the segments that it left in forward, and
/// the outputs that are kept split about a quarter of any block's segments too finely for it. A bottleneck's
/// narrow tensors do fit in the smaller segments.
std::int64_t with_fragmentation(const PlannedJob& job, std::int64_t peak) {
  const std::vector<BlockFootprint>& blocks = job.blocks;
  std::int64_t outputs = 0;
  std::int64_t largest_peak = 0;
  std::int64_t gradients = 0;
  std::int64_t largest_output = 0;
  for (std::size_t i = blocks.size() - 1; i-- > job.schedule.first_training_block;) {
    outputs += blocks[i].output;
    if (largest_output > 0 && blocks[i].output > largest_output) {
      gradients += blocks[i].peak - blocks[i].kept;
      largest_peak = std::max(largest_peak, blocks[i].peak - blocks[i].narrow);
    }
    largest_output = std::max(largest_output, blocks[i].output);
  }
  if (!job.config.recomputes) return peak + gradients;
  return std::max(peak + blocks[blocks.size() / 2].kept / 4, outputs + largest_peak);
}

/// The small tensors in the graphs of short micro-batches, which cannot use the largest graph's segments.
std::int64_t for_short_batches(const PlannedJob& job, std::int64_t peak) {
  if (!job.shape.ragged) return 0;
  const std::int64_t tensors = std::ssize(job.blocks) * (job.config.recomputes ? 1 : kNarrowTensorsInBlock);
  return std::min(tensors * kLargestSmall, peak / 4);
}

/// The peak of activations and scratch, in training, evaluation and saving. The final weights are tried on a
/// training micro-batch too. Graphs give up their memory for that and for evaluation, but not for a save.
std::int64_t activation_bytes(const PlannedJob& job) {
  const std::int64_t inference =
      std::max(inference_peak(job, job.workload.evaluation_shape(job.config), job.blocks.size()),
               inference_peak(job, job.shape, job.blocks.size()));
  const std::int64_t training = training_peak(job);
  const std::int64_t saving = saving_peak(job);
  if (!job.workload.on_gpu()) return std::max({training, inference, saving});
  const std::int64_t reserved = with_fragmentation(job, training) + training / 100 * kRoundingPercent +
                                for_short_batches(job, training);
  const bool captures = engine::can_capture(job.config, *job.workload.model);
  return std::max({reserved + (captures ? saving : 0), inference + inference / 4, saving});
}

/// What the allocator wastes on one lasting buffer: the rest of its segment, or its share of that.
std::int64_t allocator_overhead(std::int64_t bytes) {
  if (bytes <= kLargestSmall) return 0;
  if (bytes < kSmallestLarge) return kSharedSegment % bytes / (kSharedSegment / bytes);
  return kernels::round_up(bytes, kLargeRounding) - bytes;
}

/// The part of `estimate` that `buffer` counts towards.
std::int64_t& part_for(const zero::Buffer& buffer, Estimate& estimate) {
  using enum zero::Buffer::Use;
  if (buffer.tier == zero::Tier::kCpu) return estimate.offloaded;
  if (buffer.tier == zero::Tier::kNvme)
    return buffer.use == kWeights ? estimate.weights_file : estimate.optimizer_file;
  if (buffer.use == kWeights) return estimate.weights;
  if (buffer.use == kGradients) return estimate.gradients;
  return buffer.use == kOptimizer ? estimate.optimizer : estimate.buffers;
}

/// Each MPI group receives a whole unit's worth of parts to sum.
std::int64_t mpi_receive_buffers(const zero::Schedule& schedule) {
  std::map<comm::RankGroup, std::int64_t> by_group;
  for (const UnitSpec& unit : schedule.units) {
    if (!sends_gradients(unit)) continue;
    const std::int64_t width = bytes_of(unit.policy.communication_type);
    if (unit.policy.shards) by_group[unit.sharding] = std::max(by_group[unit.sharding], unit.size * width);
    if (unit.policy.has_replicas)
      by_group[unit.replicas] = std::max(by_group[unit.replicas], unit.shard_size * width);
  }
  std::int64_t total = 0;
  for (const auto& [group, bytes] : by_group) total += bytes;
  return total;
}

/// The fp32 values that a compressed optimizer carries for a unit: two errors, and 0/1 Adam's local updates.
std::int64_t compression_state(const config::Config& config, const UnitSpec& unit) {
  if (!config.compression || !unit.set->trains() || !unit.policy.has_replicas) return 0;
  const std::int64_t shard = unit.shard_size;
  return shard + shard / unit.replicas.size() + (unit.policy.takes_local_steps ? 2 * shard : 0);
}

/// Adds what some optimizers keep besides moments. LAMB's two norms for each tensor are too few to count.
void add_optimizer_extras(const PlannedJob& job, Estimate& estimate) {
  std::int64_t largest = 0;
  for (const UnitSpec& unit : job.schedule.units) {
    if (unit.set->trains()) largest = std::max(largest, unit.size);
    if (compression_state(job.config, unit) == 0) continue;
    const std::int64_t preconditioner = unit.shard_size * bytes_of(DType::kBFloat16);
    estimate.optimizer += compression_state(job.config, unit) * kFloat + preconditioner;
    estimate.buffers += 2 * sign_bytes(unit);
  }
  if (optim::Optimizer(job.config.optimizer).scope() == optim::Optimizer::Scope::kWholeMatrices)
    estimate.buffers += largest * kFloat;  // Muon's directions.
}

/// Adds DiLoCo's messages, which the host holds, and returns the fp32 values of them that a rank saves.
std::int64_t add_diloco_messages(const PlannedJob& job, const config::Diloco& options, Estimate& estimate) {
  const bool exchanges = options.workers > 1;
  std::int64_t saved = 0;
  std::int64_t largest = 0;
  for (const compress::Fragment& fragment : compress::cut_into_fragments(job.schedule, options)) {
    const std::int64_t message = compress::message_bytes(fragment.count, options);
    const std::int64_t errors = exchanges && options.bits < 32 ? fragment.count / options.workers : 0;
    const std::int64_t inbox = exchanges ? message : 0;
    estimate.offloaded += message + inbox + errors * kFloat;
    saved += kernels::divide_up(message, kFloat) + errors;
    for (const UnitSpec* unit : fragment.units) largest = std::max(largest, unit->shard_size);
  }
  // A whole shard's message is made beside the masters.
  (job.config.zero.optimizer.device == zero::Tier::kNone ? estimate.buffers : estimate.offloaded) +=
      compress::message_bytes(largest, options);
  return saved;
}

/// The most checkpoints on the disk at once. The next is written before an old one goes, and the newest that
/// is known to work stays whatever keep_last says.
std::int64_t most_checkpoints(const config::Config& config) {
  const config::Checkpoints& options = config.checkpoints;
  if (!options.enabled) return 1;
  const std::int64_t steps = config.train.steps;
  const std::int64_t milestones = options.keep_every > 0 ? steps / options.keep_every : 0;
  const bool keeps_each_by_steps = options.keep_last == 0 && options.every_steps > 0;
  const std::int64_t kept = keeps_each_by_steps ? steps / options.every_steps : options.keep_last;
  const std::int64_t most = std::max<std::int64_t>(kept, 2) + 1 + milestones;
  if (steps == 0) return most;
  const bool by_steps_alone = options.every_s == 0 && options.every_steps > 0;
  return std::min(most, by_steps_alone ? kernels::divide_up(steps, options.every_steps) + milestones : steps);
}

/// `own_values` are what each rank saves besides its units. It follows `train::CheckpointPart`.
void add_saving(const PlannedJob& job, int moments, std::int64_t own_values, Estimate& estimate) {
  const std::int64_t ranks = ranks_of(job.config);
  const std::int64_t workers = job.mesh.across_workers().size();
  // Where several groups of ranks have the same slices, they take turns to write a unit.
  std::vector<std::int64_t> by_rank(job.mesh.worker().size());
  std::int64_t values = 0;
  for (std::int64_t number = 0; const UnitSpec& unit : job.schedule.units) {
    if (unit.set->gather_only) continue;
    const std::int64_t copies = unit.policy.shards || unit.is_offloaded() ? unit.replicas.size() : 1;
    const std::int64_t slice = unit.shard_size / unit.replicas.size() * copies;
    const int arrays = 1 + (unit.set->trains() ? moments : 0) + unit.outer_array_count;
    const int shared_by_workers = unit.outer_array_count > 0 ? 2 : 1;  // The weights and the outer momentum.
    const std::int64_t writers = std::ssize(by_rank) / copies;
    for (std::int64_t& written : std::span(by_rank).subspan(number++ % copies * writers, writers))
      written += slice * arrays;
    values += slice * writers * (arrays * workers - shared_by_workers * (workers - 1));
    own_values += compression_state(job.config, unit);
  }
  if (may_save(job.config)) {
    if (saves_from_snapshot(job.config, estimate.on_gpu))
      estimate.staging = (std::ranges::max(by_rank) + own_values) * kFloat;
    estimate.checkpoint = (values + own_values * ranks) * kFloat;
  }
  const std::int64_t model = job.workload.model->saved_bytes();
  const config::Data& data = job.config.data;
  if (job.config.train.eval_every > 0 && (!data.eval.empty() || data.eval_fraction > 0))
    estimate.best = model;
  // A new best model is written before the old one goes.
  estimate.output = most_checkpoints(job.config) * estimate.checkpoint + model + 2 * estimate.best;
}

}  // namespace

PlannedJob::PlannedJob(const config::Config& layout, const Workload& work)
    : config(layout),
      workload(work),
      mesh(ranks_of(layout), layout),
      schedule(work.model->param_sets, work.model->blocks, layout, mesh, work.on_gpu()),
      shape(work.training_shape(layout)),
      blocks(footprints(shape, /*training=*/true)) {}

std::int64_t sign_bytes(const UnitSpec& unit) {
  const std::int64_t ranks = unit.replicas.size();
  return ranks * kernels::SignMessages{.part_size = unit.shard_size / ranks}.message_bytes();
}

std::vector<const params::TensorSpec*> trained_matrices(const UnitSpec& unit) {
  std::vector<const params::TensorSpec*> matrices;
  for (const params::Param& param : unit.set->params) {
    for (const params::TensorSpec& tensor : param.tensors) {
      if (!tensor.frozen && params::is_matrix(tensor)) matrices.push_back(&tensor);
    }
  }
  return matrices;
}

Estimate estimate(const config::Config& config, const Workload& workload) {
  const PlannedJob job(config, workload);
  Estimate needs{.on_gpu = workload.on_gpu(),
                 .activations = activation_bytes(job),
                 .buffers = workload.on_gpu() ? kGpuWorkspaces + workload.resident_data
                                              : mpi_receive_buffers(job.schedule),
                 .workspaces = std::ranges::max(job.blocks, {}, &nn::BlockFootprint::workspace).workspace,
                 .process = workload.process,
                 .shared = workload.shared};
  const int moments = optim::Optimizer(config.optimizer).moment_count();
  for (const zero::Buffer& buffer : job.schedule.buffers(moments)) {
    part_for(buffer, needs) += buffer.bytes();
    if (needs.on_gpu && buffer.tier == zero::Tier::kNone) needs.buffers += allocator_overhead(buffer.bytes());
  }
  add_optimizer_extras(job, needs);
  add_saving(job, moments, config.diloco ? add_diloco_messages(job, *config.diloco, needs) : 0, needs);
  return needs;
}

}  // namespace dstrain::plan
