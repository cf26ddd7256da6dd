#include "compress/one_bit_adam.h"

#include <cmath>
#include <set>

#include "base/log.h"
#include "comm/tensors.h"

namespace dstrain::compress {

OneBitAdam::OneBitAdam(const zero::UpdateContext& context)
    : context_(context), schedule_(context.config), plain_(context.config, context.units, context.device) {
  for (zero::Unit* unit : context.units.training()) {
    if (unit->policy().has_replicas) {
      compressed_.emplace_back(*unit, context.device);
    } else {
      uncompressed_.push_back(unit);
    }
  }
  std::set<const comm::Group*> seen;
  for (const CompressedUnit& unit : compressed_) {
    if (seen.insert(&unit.unit().replicas()).second) add_group(unit.unit());
  }
  if (compressed_.empty()) log::info("no weight has a replica, so the optimizer stays uncompressed");
}

void OneBitAdam::add_group(const zero::Unit& first) {
  std::vector<const CompressedUnit*> units;
  SignAllReduce::Preconditioners preconditioners;
  for (const CompressedUnit& unit : compressed_) {
    if (&unit.unit().replicas() != &first.replicas()) continue;
    units.push_back(&unit);
    preconditioners.push_back(unit.preconditioner());
  }
  const bool of_experts = first.spec().experts_held > 0 && context_.config.model.moe.ep_size > 1;
  groups_.push_back(
      {of_experts ? "experts" : "world", units, {first.replicas(), context_.device, preconditioners}});
}

void OneBitAdam::warm_up(const std::function<void(zero::MicroStep)>& dry_run) {
  dry_run({.reduces_gradients = false});
  for (ReplicaGroup& group : groups_) group.reduce.connect();
}

void OneBitAdam::continue_from(const kernels::StepState& state) {
  step_ = state;
  if (has_frozen_variance()) prepare_preconditioners(state.applied);
}

// Where gradients are not summed, the norm of their sum is estimated from a count sketch. The estimate is not
// finite if any rank's gradient is not.
at::Tensor OneBitAdam::gradient_squares(const at::Tensor& reduced, zero::MicroStep at) const {
  if (at.reduces_gradients) return reduced;
  const at::TensorOptions floats = at::dtype(at::kFloat).device(context_.device.torch_device());
  const at::Tensor sketch = at::zeros({kernels::kSketchWidth}, floats);
  std::uint64_t key = 0;
  for (const CompressedUnit& unit : compressed_) {
    const kernels::ShardView shard = unit.shard().view();
    const at::Tensor rows = at::empty({shard.chunk_count, kernels::kSketchWidth}, floats);
    // Each shard of a unit has random signs of its own, or their terms would be correlated.
    const std::uint64_t first = unit.unit().partition().first_of_mine(unit.unit().size());
    unit.launch(kernels::SketchGradient{shard, context_.state, (++key << 40U) + first, data_of<float>(rows)});
    sketch.add_(rows.sum(0));
  }
  comm::Group& worker = context_.device.groups().worker();
  const at::Tensor sent = sketch.to(at::kBFloat16);
  context_.device.submit([&worker, sent] { worker.all_reduce(sent); });
  context_.device.join();
  return at::cat({reduced, sent.to(at::kDouble).square().sum(0, /*keepdim=*/true) / worker.size()});
}

void OneBitAdam::update_from_host(const WaitForDecision& wait) {
  const kernels::StepState step = wait();
  if (step.skipped) return;
  const Exchange exchange =
      exchange_of(step_.applied + 1, /*ends_run=*/step.attempted == context_.config.train.steps);
  step_ = step;
  if (exchange == Exchange::kWarmUp) return update_uncompressed(context_.units.training());
  update_uncompressed(uncompressed_);
  update_compressed(exchange);
}

// All ranks have the old momentum, so only what the gradient adds to it is sent.
void OneBitAdam::update_compressed(Exchange /*exchange*/) {
  prepare_preconditioners(step_.applied);
  average(
      [&](const CompressedUnit& unit) -> SignAllReduce::Input {
        return {unit.shard().grad, step_.one_minus_beta1 * step_.grad_factor * unit.replicas()};
      },
      [&](const CompressedUnit& unit, const kernels::SignMessages& mean) { apply_signs(unit, mean); });
}

void OneBitAdam::apply_signs(const CompressedUnit& unit, const kernels::SignMessages& mean) {
  unit.launch(kernels::ReadSigns{unit.view(), mean, step_.beta1, step_size()});
}

void OneBitAdam::average(
    const std::function<SignAllReduce::Input(const CompressedUnit&)>& input,
    const std::function<void(const CompressedUnit&, const kernels::SignMessages&)>& read) {
  for (ReplicaGroup& group : groups_) {
    std::vector<SignAllReduce::Input> inputs;
    inputs.reserve(group.units.size());
    for (const CompressedUnit* unit : group.units) inputs.push_back(input(*unit));
    group.reduce.run(inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) read(*group.units[i], group.reduce.result(i));
  }
}

void OneBitAdam::prepare_preconditioners(std::int64_t update) {
  const std::int64_t last = schedule_.last_variance_update(update);
  if (std::exchange(preconditioners_of_, last) == last) return;
  context_.device.mark()->wait();  // Reading the sums would wait with no time limit.
  make_preconditioners(compressed_, variance_correction(last), context_.config.optimizer.eps);
}

double OneBitAdam::variance_correction(std::int64_t update) const {
  return 1 / (1 - std::pow(context_.config.optimizer.beta2, static_cast<double>(step_.inherited + update)));
}

kernels::StepSize OneBitAdam::step_size() const {
  return {step_.lr * step_.first_moment_correction,
          step_.lr * static_cast<float>(context_.config.optimizer.weight_decay)};
}

std::vector<zero::ExtraState> OneBitAdam::extra_state() const {
  std::vector<zero::ExtraState> all;
  for (const ReplicaGroup& group : groups_) {
    all.push_back({group.name + ".worker_error", group.reduce.worker_error(), true});
    all.push_back({group.name + ".server_error", group.reduce.server_error(), true});
  }
  return all;
}

}  // namespace dstrain::compress
