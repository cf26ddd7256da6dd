#include "compress/diloco.h"

#include <algorithm>

#include "comm/tensors.h"

namespace dstrain::compress {
namespace {

using zero::Arrays;
using zero::Piece;

/// Null for one that the config does not have.
float* outer_array(const optim::Shard& shard, zero::OuterArray array) {
  return array < shard.moments.size() ? data_of<float>(shard.moments[array]) : nullptr;
}

}  // namespace

Diloco::Diloco(const zero::UpdateContext& context, std::unique_ptr<zero::UpdateStrategy> inner)
    : context_(context), options_(context.config.diloco.value()), inner_(std::move(inner)) {
  const std::span<zero::Unit* const> training = context.units.training();
  for (const Fragment& fragment : cut_into_fragments(context.units.schedule(), options_)) {
    std::vector<zero::Unit*> units;
    units.reserve(fragment.units.size());
    for (const zero::UnitSpec* spec : fragment.units)
      units.push_back(
          *std::ranges::find(training, spec, [](const zero::Unit* unit) { return &unit->spec(); }));
    fragments_.push_back({fragment, units, {fragment, options_, *context.link, context.device}});
  }
  for (const zero::Unit& unit : context.units) {
    if (unit.set().kind != params::ParamSet::Kind::kStatistics || options_.workers == 1) continue;
    const at::Tensor& values = unit.shard_on_device()->master;
    statistics_.push_back({values, values.clone()});
  }
  std::int64_t largest = 0;
  for (zero::Unit* unit : training) {
    largest = std::max(largest, unit->spec().shard_size);
    unit->sweep([](Piece /*piece*/,
                   const optim::Shard& shard) { shard.moments[zero::kOtherWeights].copy_(shard.master); },
                /*moves_weights=*/false, Arrays::kOuter);
  }
  context.units.finish_sweeps();
  const at::Device place = training.front()->policy().offloads() ? at::kCPU : context.device.torch_device();
  scratch_ = at::zeros({message_bytes(largest, options_)}, at::dtype(at::kByte).device(place));
}

void Diloco::continue_from(const kernels::StepState& state) {
  inner_->continue_from(state);
  step_ = state.attempted;
}

void Diloco::update_from_host(const WaitForDecision& wait) {
  inner_->update_from_host(wait);
  if (++step_ == context_.config.train.steps) return finish_run();
  for (Exchanged& exchanged : fragments_) {
    if (exchanged.fragment.is_sent_after(step_)) send(exchanged);
    if (exchanged.fragment.is_sent_after(step_ - options_.delay) && exchanged.reduce.is_started())
      apply(exchanged, outer_rule(/*is_delayed=*/options_.delay > 0));
  }
}

// Every fragment is exchanged at once, so that the model has all of the training. One that is not due gets
// the workers' mean: momentum would move it by a whole round's worth for a part of a round.
void Diloco::finish_run() {
  for (Exchanged& exchanged : fragments_) {
    if (exchanged.reduce.is_started()) apply(exchanged, outer_rule(/*is_delayed=*/true));
    send(exchanged);
  }
  for (Exchanged& exchanged : fragments_) {
    const bool is_due = exchanged.fragment.is_sent_after(step_);
    apply(exchanged, is_due ? outer_rule(/*is_delayed=*/false) : kernels::OuterRule{.lr = 1}, is_due);
  }
}

// A worker that has trained on while the message travelled keeps half of its weights, as in the paper.
kernels::OuterRule Diloco::outer_rule(bool is_delayed) const {
  return {.lr = static_cast<float>(options_.outer_lr),
          .momentum = static_cast<float>(options_.outer_momentum),
          .kept = is_delayed ? 0.5F : 0.0F};
}

at::Tensor Diloco::message_of(const zero::Unit& unit) const {
  return scratch_.narrow(0, 0, message_bytes(unit.spec().shard_size, options_));
}

// The replicas of a shard all make the same message, and each sends its own part of it.
void Diloco::send(Exchanged& exchanged) {
  for (std::size_t index = 0; index < exchanged.units.size(); ++index) {
    zero::Unit& unit = *exchanged.units[index];
    const at::Tensor message = message_of(unit);
    const kernels::Changes changes{data_of<std::uint16_t>(message), options_.bits};
    if (unit.policy().offloads()) message.zero_();  // A sweep leaves out the pieces that are frozen.
    unit.sweep(
        [changes](Piece piece, const optim::Shard& shard) {
          kernels::launch(stream_of(shard.master),
                          kernels::PackChanges{.count = piece.count,
                                               .shared = outer_array(shard, zero::kOtherWeights),
                                               .own = data_of<float>(shard.master),
                                               .error = outer_array(shard, zero::kOuterError),
                                               .out = changes.from(piece.first)});
        },
        /*moves_weights=*/false, Arrays::kOuter);
    context_.units.finish_sweeps();
    exchanged.reduce.message(index).copy_(unit.replicas().mine(message), /*non_blocking=*/true);
  }
  exchanged.reduce.start();
}

void Diloco::apply(Exchanged& exchanged, kernels::OuterRule rule, bool with_momentum) {
  exchanged.reduce.finish();
  inner_->use_synchronized_weights();  // The working weights are about to be written from the masters.
  comm::Device& device = context_.device;
  for (std::size_t index = 0; index < exchanged.units.size(); ++index) {
    zero::Unit& unit = *exchanged.units[index];
    const at::Tensor message = message_of(unit);
    unit.replicas().mine(message).copy_(exchanged.reduce.message(index), /*non_blocking=*/true);
    if (unit.replicas().size() > 1) {
      const at::Tensor on_device = message.to(device.torch_device());
      device.submit([&replicas = unit.replicas(), on_device] { replicas.all_gather(on_device); });
      device.join();
      if (!on_device.is_same(message)) {
        device.mark()->wait();
        message.copy_(on_device);
      }
    }
    const kernels::Changes mean{data_of<std::uint16_t>(message), options_.bits};
    unit.sweep(
        [=](Piece piece, const optim::Shard& shard) {
          kernels::launch(stream_of(shard.master),
                          kernels::OuterStep{
                              .count = piece.count,
                              .mean = mean.from(piece.first),
                              .rule = rule,
                              .velocity = with_momentum ? outer_array(shard, zero::kOuterMomentum) : nullptr,
                              .shared = outer_array(shard, zero::kOtherWeights),
                              .own = data_of<float>(shard.master),
                              .weight = buffer_of(shard.weight)});
        },
        /*moves_weights=*/true, Arrays::kOuter);
    context_.units.finish_sweeps();
  }
}

void Diloco::use_local_weights() {
  if (std::exchange(has_shared_weights_, false)) {
    swap_weights();
    for (const Statistics& statistics : statistics_) statistics.in_use.copy_(statistics.own);
  }
  inner_->use_local_weights();
}

// A mean that is on its way stays unapplied, so that evaluating and saving do not change the run.
void Diloco::use_synchronized_weights() {
  if (std::exchange(has_shared_weights_, true)) return;
  inner_->use_synchronized_weights();
  swap_weights();
  average_statistics();
  context_.link->join();
}

void Diloco::swap_weights() {
  for (zero::Unit* unit : context_.units.training()) {
    unit->sweep(
        [](Piece piece, const optim::Shard& shard) {
          kernels::launch(
              stream_of(shard.master),
              kernels::SwapWeights{piece.count, data_of<float>(shard.master),
                                   outer_array(shard, zero::kOtherWeights), buffer_of(shard.weight)});
        },
        /*moves_weights=*/true, Arrays::kOuter);
  }
  context_.units.finish_sweeps();
}

// In doubles, so that statistics that are frozen, and so equal, keep their bits.
void Diloco::average_statistics() {
  for (const Statistics& statistics : statistics_) {
    statistics.own.copy_(statistics.in_use);
    context_.device.mark()->wait();
    const at::Tensor sum = statistics.own.cpu().to(at::kDouble);
    context_.link->submit(0, [sum](comm::Group& workers) { workers.all_reduce(sum); });
    context_.link->join();
    statistics.in_use.copy_(sum.div(options_.workers).to(at::kFloat));
  }
}

// What all of one worker's ranks share differs between the workers. Each rank saves its own, and the first
// worker's also serves a resume on another layout.
std::vector<zero::ExtraState> Diloco::extra_state() const {
  std::vector<zero::ExtraState> all;
  for (const zero::ExtraState& extra : inner_->extra_state()) {
    if (!extra.per_rank) all.push_back(extra);
    all.push_back({extra.name, extra.values, true});
  }
  for (std::size_t number = 0; number < fragments_.size(); ++number) {
    for (const auto& [name, values] : fragments_[number].reduce.state())
      all.push_back({fmt::format("fragment.{}.{}", number, name), values, true});
  }
  for (std::size_t number = 0; number < statistics_.size(); ++number)
    all.push_back({fmt::format("statistics.{}", number), statistics_[number].own, true});
  return all;
}

}  // namespace dstrain::compress
