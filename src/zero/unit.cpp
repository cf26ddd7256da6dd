#include "zero/unit.h"

#include <bit>
#include <cmath>

#include "comm/tensors.h"
#include "zero/offload.h"

namespace dstrain::zero {
namespace {

bool holds_experts(const params::ParamSet& set) { return set.kind == params::ParamSet::Kind::kExperts; }

comm::Group& replicas_of(const params::ParamSet& set, const comm::Groups& groups) {
  return holds_experts(set) ? groups.expert_replicas() : groups.world();
}

std::optional<params::Layout::Holding> holding_of(const params::ParamSet& set, const comm::Groups& groups) {
  if (!holds_experts(set)) return std::nullopt;
  const std::int64_t experts = std::ssize(set.params.front().tensors);
  return {{groups.expert_parallel().first_of_mine(experts), experts / groups.expert_parallel().size()}};
}

}  // namespace

Unit::Unit(params::ParamSet& set, bool is_tied, const config::Config& config, comm::Device& device)
    : set_(&set),
      options_(config.zero),
      policy_(set.kind == params::ParamSet::Kind::kStatistics
                  ? Policy::for_statistics()
                  : Policy(config, replicas_of(set, device.groups()).size(), is_tied)),
      partition_(replicas_of(set, device.groups()), policy_.shards),
      device_(&device),
      layout_(set, partition_.group_size(), holding_of(set, device.groups())) {}

std::vector<params::Segment> Unit::segments_of(Piece piece) const {
  return layout_.segments(partition_.first_of_mine(size()) + piece.first, piece.count);
}

std::vector<kernels::Chunk> Unit::chunks_of(Piece piece) const {
  return params::trainable_chunks(segments_of(piece));
}

void Unit::prepare_weights(std::shared_ptr<Slot> weights, Offload* offload) {
  weights_ = std::move(weights);
  for (std::size_t i = 0; i < set_->params.size(); ++i)
    set_->params[i].value = layout_.view(whole_weights(), i);
  ShardState::Spec spec{.count = shard_size(),
                        .weights = policy_.rings_weights ? at::Tensor() : partition_.mine(whole_weights()),
                        .weights_drift = policy_.weights_drift,
                        .chunks_of = [this](Piece piece) { return chunks_of(piece); }};
  state_ = policy_.offloads() ? offload->make_state(std::move(spec), policy_)
                              : make_device_state(std::move(spec), options_, device_->torch_device());
}

void Unit::prepare_training(Loans loans, int moment_count) {
  loans_ = std::move(loans);
  for (std::size_t i = 0; i < set_->params.size(); ++i) {
    if (set_->params[i].trains()) set_->params[i].grad = layout_.view(whole_gradient(), i);
  }
  const std::vector<kernels::Chunk> chunks = chunks_of({0, shard_size()});
  if (!chunks.empty()) first_trained_ = chunks.front().first;
  reduced_.chunks = chunks_on(device_->torch_device(), chunks);
  if (!policy_.rings_gradients) {
    reduced_.grad = partition_.mine(whole_gradient());
  } else if (policy_.offloads()) {
    reduced_.grad = loans_.landing.narrow(0, 0, shard_size());
  } else {
    reduced_.grad = at::zeros({shard_size()}, whole_gradient().options().dtype(scalar_type(policy_.reduced)));
  }
  state_->prepare_training(moment_count, reduced_.grad);
}

void Unit::start_gather() {
  if (policy_.rings_weights ? std::exchange(weights_->holder, this) == this : !partition_.is_sharded())
    return;
  const at::Tensor weights = whole_weights();
  if (policy_.poisons && policy_.rings_weights) {
    await_weights();
    weights_->memory.fill_(NAN);
  } else if (policy_.poisons) {
    const at::Tensor own = partition_.mine(weights).clone();
    partition_.mine(weights.fill_(NAN)).copy_(own);
  }
  weights_->last_use =
      device_->submit([partition = partition_, weights, state = policy_.rings_weights ? state_ : nullptr] {
        if (state) state->copy_weights(partition.mine(weights));
        partition.gather(weights);
      });
}

void Unit::begin_backward(MicroStep at) {
  const bool starts_afresh = at.first || policy_.rings_gradients;
  device_->wait(loans_.gradients->last_use);
  if (starts_afresh && policy_.poisons) loans_.gradients->memory.fill_(NAN);
  for (params::Param& param : set_->params) param.has_grad = !starts_afresh;
}

// The norm is taken unit by unit behind the reductions, so it is all but done when backward ends. Under
// offload the sum of earlier micro-batches is fetched back to be added to, so that the device sees the whole
// of it.
void Unit::end_backward(MicroStep at) {
  for (params::Param& param : set_->params) param.prepare_to_add();  // Zeroes what the block did not write.
  if (!at.last && !policy_.rings_gradients) return;
  const at::Tensor written = whole_gradient();
  if (!at.exchanges && policy_.communicates) {
    if (at.injects_overflow) written.narrow(0, first_trained_, 1).fill_(INFINITY);
    loans_.squares.zero_();
    return;
  }
  const at::Tensor wire = policy_.wire == policy_.written ? written : loans_.wire.narrow(0, 0, size());
  const at::Tensor host = state_->host_gradient();
  const bool adds = policy_.rings_gradients && !at.first;
  const kernels::GradientSquares squares{reduced_.view(), loans_.state, 1.0 / partition_.owners(),
                                         data_of<double>(loans_.squares)};
  loans_.gradients->last_use =
      device_->submit([=, partition = partition_, communicates = policy_.communicates, reduced = reduced_,
                       first = first_trained_] {
        if (!wire.is_same(written)) convert(written, wire);
        if (communicates) partition.reduce(wire);
        if (adds && host.defined()) reduced.grad.copy_(host, /*non_blocking=*/true);
        const at::Tensor sum = partition.mine(wire);
        if (sum.data_ptr() != reduced.grad.data_ptr()) convert(sum, reduced.grad, adds);
        if (at.last && at.injects_overflow) reduced.grad.narrow(0, first, 1).fill_(INFINITY);
        if (at.last) kernels::launch(stream_of(written), squares);
        if (host.defined()) host.copy_(reduced.grad, /*non_blocking=*/true);
      });
}

void Unit::fill(const std::function<void(const params::Segment&, const at::Tensor& values)>& filler) {
  state_->fill([&](Piece piece, const at::Tensor& values) {
    for (const params::Segment& segment : segments_of(piece))
      filler(segment, values.narrow(0, segment.offset, segment.count));
  });
}

// Each round brings together the same piece of every shard: [holdings, shards of a holding, the piece].
void Unit::visit_masters(const std::function<void(const params::Segment&, std::span<const float>)>& visitor) {
  const Partition holdings(device_->groups().expert_parallel(), /*sharded=*/holds_experts(*set_));
  const std::int64_t shards = holdings.parts() * partition_.parts();
  const auto share =
      std::bit_floor<std::uint64_t>(std::max(params::kAlignment, piece_size(options_) / shards));
  const std::vector<params::Segment> tensors = layout_.segments_by_offset();
  for (const Piece piece : cut_into_pieces(shard_size(), static_cast<std::int64_t>(share))) {
    const at::Tensor round = at::empty({shards * piece.count}, weights_->memory.options().dtype(at::kFloat));
    partition_.mine(holdings.mine(round)).copy_(peek(0, piece));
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
           params::clip(tensors, shard * shard_size() + piece.first, piece.count))
        visitor(run, std::span(values + run.offset, run.count));
    }
  }
}

// A rank that failed this has trained a model other than the one that is being saved.
void Unit::check_weights(Piece piece, const at::Tensor& masters) const {
  if (policy_.rings_weights) return;
  const at::Tensor weights =
      whole_weights().view({partition_.parts(), -1}).narrow(1, piece.first, piece.count);
  const at::Tensor rounded = masters.view(weights.sizes()).to(weights.scalar_type());
  const bool weights_are_rounded_masters =
      (rounded == weights).logical_or_(rounded.isnan()).all().item<bool>();
  DS_ASSERT(weights_are_rounded_masters);
}

}  // namespace dstrain::zero
