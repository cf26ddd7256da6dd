#include "zero/unit.h"

#include <bit>
#include <cmath>

#include "comm/tensors.h"
#include "zero/offload.h"

namespace dstrain::zero {
namespace {

std::optional<params::Layout::Holding> holding_of(const UnitSpec& spec, const comm::Groups& groups) {
  if (spec.experts_held == 0) return std::nullopt;
  return {
      {groups.expert_parallel().first_of_mine(spec.set->params.front().expert_count()), spec.experts_held}};
}

/// The side stream's work on a finished gradient: the sum over the sharding group, over the micro-batches and
/// over the replicas, in that order.
struct Reduction {
  Partition partition;
  comm::Group* replicas;  ///< Null unless they are summed over now.
  at::Tensor written;     ///< By backward.
  at::Tensor sent;        ///< The same, or scratch of the type that travels.
  at::Tensor reduced;     ///< This rank's shard of the sum.
  at::Tensor on_host;     ///< Its copy, under offload.
  bool adds;              ///< To the sum of earlier micro-batches.

  void run() const {
    if (sent.dtype() != written.dtype()) convert(written, sent);
    const bool lands_directly = partition.is_sharded() && !adds && sent.dtype() == reduced.dtype();
    const at::Tensor sum = lands_directly ? reduced : partition.mine(sent);
    partition.reduce(sent, sum);
    if (adds) return add(sum);
    if (replicas != nullptr) replicas->all_reduce(sum);
    if (sum.data_ptr() != reduced.data_ptr()) convert(sum, reduced);
  }

  // Under offload the earlier sum is fetched back, so that the device sees the whole of it.
  void add(const at::Tensor& sum) const {
    if (on_host.defined()) reduced.copy_(on_host, /*non_blocking=*/true);
    convert(sum, reduced, /*add=*/true);
    if (replicas == nullptr) return;
    if (sum.dtype() == reduced.dtype()) return replicas->all_reduce(reduced);
    convert(reduced, sum);
    replicas->all_reduce(sum);
    convert(sum, reduced);
  }
};

}  // namespace

Unit::Unit(params::ParamSet& set, const UnitSpec& spec, Slot& weights, Offload* offload, comm::Device& device)
    : set_(&set),
      spec_(&spec),
      device_(&device),
      partition_(device.groups().over(spec.group()), spec.policy.shards),
      replicas_(&device.groups().over(spec.replicas)),
      layout_(set, static_cast<int>(spec.holder_count), holding_of(spec, device.groups())),
      weights_(&weights) {
  for (std::size_t i = 0; params::Param& param : set.params) param.value = layout_.view(whole_weights(), i++);
  const at::Tensor persistent =
      policy().weights_double_buffered ? at::Tensor() : partition_.mine(whole_weights());
  state_ = spec.is_offloaded() ? offload->make_state(spec, persistent)
                               : make_device_state(spec, persistent, device);
}

std::vector<params::Segment> Unit::segments_of(Piece piece) const {
  return layout_.segments(partition_.first_of_mine(size()) + piece.first, piece.count);
}

std::vector<kernels::Chunk> Unit::chunks_of(Piece piece) const {
  return params::trainable_chunks(segments_of(piece));
}

void Unit::prepare_training(SharedBuffers shared, int moment_count) {
  shared_ = std::move(shared);
  for (std::size_t i = 0; params::Param& param : set_->params) {
    if (param.trains()) param.grad = layout_.view(whole_gradient(), i);
    ++i;
  }
  const at::Tensor own = allocate(spec_->gradient_shard, *device_);
  if (policy().offloads()) host_gradient_ = own;
  reduced_.chunks = chunks_on(device_->torch_device(), chunks_of({0, spec_->shard_size}));
  if (policy().gradients_double_buffered) {
    reduced_.grad = policy().offloads() ? shared_.offload_scratch.narrow(0, 0, spec_->shard_size) : own;
  } else {
    reduced_.grad = partition_.mine(whole_gradient());
  }
  state_->prepare_training(moment_count, own.defined() ? own : reduced_.grad,
                           [this](Piece piece) { return chunks_of(piece); });
}

void Unit::run(Action::Kind action, MicroStep at) {
  using enum Action::Kind;
  if (action == kGather) return start_gather();
  if (action == kAwaitWeights) return device_->wait(weights_->last_use);
  if (action == kBeginGradient) {
    const bool starts_afresh = at.first || policy().gradients_double_buffered;
    device_->wait(shared_.gradients->last_use);
    if (starts_afresh && policy().poisons) shared_.gradients->memory.fill_(NAN);
    for (params::Param& param : set_->params) param.has_grad = !starts_afresh;
    return;
  }
  for (params::Param& param : set_->params) param.prepare_to_add();  // Zeroes what the block did not write.
  if (action == kReduce) return start_reduction(at);
  if (at.last) shared_.squares.zero_();  // The norm leaves out a gradient that is kept.
}

void Unit::start_gather() {
  const at::Tensor weights = whole_weights();
  const bool double_buffered = policy().weights_double_buffered;
  if (policy().poisons && double_buffered) {
    device_->wait(weights_->last_use);
    weights_->memory.fill_(NAN);
  } else if (policy().poisons) {
    const at::Tensor own = partition_.mine(weights).clone();
    partition_.mine(weights.fill_(NAN)).copy_(own);
  }
  weights_->last_use =
      device_->submit([partition = partition_, weights, state = double_buffered ? state_ : nullptr] {
        if (state) state->copy_weights(partition.mine(weights));
        partition.gather(weights);
      });
}

// The norm is taken unit by unit behind the reductions, so it is all but done when backward ends.
void Unit::start_reduction(MicroStep at) {
  const bool sums_replicas = policy().has_replicas && at.sums_replicas();
  const Reduction reduction{.partition = partition_,
                            .replicas = sums_replicas ? replicas_ : nullptr,
                            .written = whole_gradient(),
                            .sent = policy().communication_type == policy().gradient_type
                                        ? whole_gradient()
                                        : shared_.send_scratch.narrow(0, 0, size()),
                            .reduced = reduced_.grad,
                            .on_host = host_gradient_,
                            .adds = policy().gradients_double_buffered && !at.first};
  const bool is_whole_sum = policy().has_replicas ? sums_replicas : at.last;
  if (at.last && !is_whole_sum) shared_.squares.zero_();  // As for a gradient that is kept.
  const kernels::GradientSquares squares{reduced_.view(), shared_.state, 1.0 / replicas_->size(),
                                         data_of<double>(shared_.squares)};
  shared_.gradients->last_use = device_->submit([=] {
    reduction.run();
    if (is_whole_sum) kernels::launch(stream_of(reduction.reduced), squares);
    if (reduction.on_host.defined()) reduction.on_host.copy_(reduction.reduced, /*non_blocking=*/true);
  });
}

void Unit::fill(const std::function<void(const params::Segment&, const at::Tensor& values)>& filler) {
  state_->fill([&](Piece piece, const at::Tensor& values) {
    for (const params::Segment& segment : segments_of(piece))
      filler(segment, values.narrow(0, segment.offset, segment.count));
  });
}

// Each round gathers the same piece of every shard, in the shape [ep_size, shards, piece_size].
void Unit::visit_masters(const std::function<void(const params::Segment&, std::span<const float>)>& visitor) {
  DS_ASSERT(!set_->gather_only);
  const Partition holdings(device_->groups().expert_parallel(), /*sharded=*/spec_->experts_held > 0);
  const std::int64_t shards = holdings.parts() * partition_.parts();
  const auto from_each =
      std::bit_floor<std::uint64_t>(std::max(params::kAlignment, spec_->piece_size / shards));
  const std::vector<params::Segment> tensors = layout_.segments_by_offset();
  for (const Piece piece : cut_into_pieces(spec_->shard_size, static_cast<std::int64_t>(from_each))) {
    const at::Tensor round = at::empty({shards * piece.count}, weights_->memory.options().dtype(at::kFloat));
    partition_.mine(holdings.mine(round)).copy_(state_->read(0, piece));
    device_->submit([partition = partition_, holdings, round] {
      partition.gather(holdings.mine(round));
      holdings.gather(round);
    });
    device_->join();
    device_->mark()->wait();
    check_weights(piece, holdings.mine(round));
    const at::Tensor host = round.cpu();
    for (std::int64_t shard = 0; shard < shards; ++shard) {
      const float* values = data_of<float>(host) + shard * piece.count;
      for (const params::Segment& run :
           params::clip(tensors, shard * spec_->shard_size + piece.first, piece.count))
        visitor(run, std::span(values + run.offset, run.count));
    }
  }
}

// Throws if the working weights are not the cast masters: this rank would then have trained another model
// than the one being saved.
void Unit::check_weights(Piece piece, const at::Tensor& masters) const {
  if (policy().weights_double_buffered) return;
  const at::Tensor weights =
      whole_weights().view({partition_.parts(), -1}).narrow(1, piece.first, piece.count);
  const at::Tensor rounded = masters.view(weights.sizes()).to(weights.scalar_type());
  const bool weights_are_rounded_masters =
      (rounded == weights).logical_or_(rounded.isnan()).all().item<bool>();
  DS_ASSERT(weights_are_rounded_masters);
}

}  // namespace dstrain::zero
