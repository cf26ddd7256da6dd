#include "zero/sharded_optimizer.h"

#include <algorithm>

#include "comm/tensors.h"

namespace dstrain::zero {

using Scope = optim::Optimizer::Scope;

ShardedOptimizer::ShardedOptimizer(const config::Config& config, Units& units, comm::Device& device)
    : optimizer_(config.optimizer),
      units_(&units),
      device_(&device),
      // bf16 products are slow on most CPUs, and GPUs that run fp16 may have none.
      matrix_precision_(device.torch_device().is_cuda() && config.precision.parameters == DType::kBFloat16
                            ? at::kBFloat16
                            : at::kFloat) {
  std::vector<std::int64_t> tensors;
  std::int64_t largest = 0;
  for (const Unit* unit : units.training()) {
    tensors.push_back(unit->layout().tensor_count());
    largest = std::max(largest, unit->size());
  }
  if (optimizer_.scope() == Scope::kWholeMatrices)
    directions_ = at::zeros({largest}, at::dtype(at::kFloat).device(device.torch_device()));
  if (optimizer_.scope() != Scope::kTensorNorms) return;
  const at::Device place = units.training().front()->policy().offloads() ? at::kCPU : device.torch_device();
  norms_ = at::zeros({c10::sum_integers(tensors), 2}, at::dtype(at::kDouble).device(place));
  const std::vector<at::Tensor> parts = norms_.split_with_sizes(tensors);
  for (std::size_t i = 0; i < parts.size(); ++i) norms_of_[units.training()[i]] = parts[i];
}

void ShardedOptimizer::update(std::span<Unit* const> units, const kernels::StepState* state) {
  std::vector<const optim::Shard*> on_device(units.size());
  std::ranges::transform(units, on_device.begin(), &Unit::shard_on_device);
  if (optimizer_.scope() == Scope::kElement && std::ranges::count(on_device, nullptr) == 0)
    return optimizer_.update_together(std::move(on_device), state);

  if (optimizer_.scope() == Scope::kTensorNorms) measure_norms(units, state);
  for (Unit* unit : units) {
    if (optimizer_.scope() == Scope::kWholeMatrices) {
      update_matrices(*unit, state);
      continue;
    }
    unit->sweep([this, state, norms = norms_.defined() ? norms_of(*unit) : norms_](
                    Piece /*piece*/, const optim::Shard& shard) { optimizer_.update(shard, state, norms); },
                /*moves_weights=*/true);
  }
  units_->finish_sweeps();
}

// One all-reduce over a sharding group serves all units. A rank has zeros for the experts that it does not
// hold.
void ShardedOptimizer::measure_norms(std::span<Unit* const> units, const kernels::StepState* state) {
  norms_.zero_();
  for (Unit* unit : units) {
    unit->sweep(
        [this, state, norms = norms_of(*unit)](Piece /*piece*/, const optim::Shard& shard) {
          optimizer_.first_pass(shard, state, norms);
        },
        /*moves_weights=*/false);
  }
  units_->finish_sweeps();
  if (std::ranges::none_of(units, [](const Unit* unit) { return unit->policy().shards; })) return;
  const at::Tensor sums = norms_.to(device_->torch_device());
  const comm::Groups& groups = device_->groups();
  run_collective([&group = groups.over(groups.mesh().holders_of_dense().sharding), flat = sums.view(-1)] {
    group.all_reduce(flat);
  });
  if (sums.is_same(norms_)) return;
  device_->mark()->wait();
  norms_.copy_(sums);
}

// Each rank orthogonalises the matrices that reach into its part of the unit, and keeps that part. So one
// all-gather is enough: of the inputs if the unit is sharded, and otherwise of the results.
void ShardedOptimizer::update_matrices(Unit& unit, const kernels::StepState* state) {
  const at::Tensor whole = directions_.narrow(0, 0, unit.size()).zero_();
  const at::Tensor own = unit.partition().mine(whole);
  std::vector<params::Segment> matrices = unit.layout().segments(0, unit.size());
  std::erase_if(matrices, [](const params::Segment& s) { return s.tensor->frozen || !is_matrix(*s.tensor); });
  const Partition parts(unit.partition().group(), unit.policy().communicates() && !matrices.empty());
  const auto complete = [&] {
    if (parts.is_sharded()) run_collective([parts, whole] { parts.gather(whole); });
  };

  unit.sweep(
      [=, this](Piece piece, const optim::Shard& shard) {
        const at::Tensor direction = piece.of(own).to(shard.master.device());
        optimizer_.first_pass(shard, state, direction);
        piece.of(own).copy_(direction);
      },
      /*moves_weights=*/false);
  units_->finish_sweeps();

  if (unit.policy().shards) complete();
  const std::int64_t first = parts.first_of_mine(unit.size());
  for (const params::Segment& matrix : matrices) {
    if (matrix.offset + matrix.count <= first || matrix.offset >= first + parts.size_of_mine(unit.size()))
      continue;
    optim::orthogonalise(
        whole.narrow(0, matrix.offset, matrix.count).view({matrix.tensor->shape.front(), -1}),
        matrix_precision_);
  }
  if (!unit.policy().shards) complete();

  if (unit.policy().offloads()) device_->mark()->wait();
  unit.sweep(
      [=, this](Piece piece, const optim::Shard& shard) {
        optimizer_.update(shard, state, piece.of(own).to(shard.master.device()));
      },
      /*moves_weights=*/true);
  units_->finish_sweeps();  // The next unit reuses `directions_`.
}

void ShardedOptimizer::run_collective(std::function<void()> collective) {
  device_->submit(std::move(collective));
  device_->join();
}

}  // namespace dstrain::zero
