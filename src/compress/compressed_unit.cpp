#include "compress/compressed_unit.h"

#include "comm/tensors.h"

namespace dstrain::compress {
namespace {

/// The smallest preconditioner, as a share of the root of its tensor's mean variance. A rare token's variance
/// is tiny, and would let one gradient move its weights far.
constexpr double kFloorShare = 0.3;

/// `sums` is [..., 2], of variances and of their number. Where there are none the result is `otherwise`.
at::Tensor mean_variance(const at::Tensor& sums, const at::Tensor& otherwise) {
  const at::Tensor count = sums.select(-1, 1);
  return at::where(count > 0, sums.select(-1, 0) / count, otherwise);
}

}  // namespace

CompressedUnit::CompressedUnit(zero::Unit& unit, comm::Device& device)
    : unit_(&unit),
      device_(&device),
      preconditioner_(at::zeros({unit.spec().shard_size}, shard().master.options().dtype(at::kBFloat16))),
      stream_(stream_of(preconditioner_)) {}

kernels::OneBitView CompressedUnit::view() const {
  return {shard().view(), data_of<float>(shard().moments[0]), data_of<float>(shard().moments[1]),
          data_of(preconditioner_)};
}

at::Tensor CompressedUnit::sum_by_tensor(const std::function<void(kernels::SumPair*)>& measure) const {
  at::Tensor sums =
      at::zeros({unit_->layout().tensor_count(), 2}, preconditioner_.options().dtype(at::kDouble));
  optim::sum_by_tensor(shard(), sums, measure);
  if (!unit_->policy().shards) return sums;
  device_->submit([&group = unit_->partition().group(), flat = sums.view(-1)] { group.all_reduce(flat); });
  device_->join();
  return sums;
}

// A tensor that has had no gradient, such as an idle expert, borrows the mean of its unit, or else that of
// the dense units, which all ranks have.
void make_preconditioners(std::span<const CompressedUnit> units, double correction, double eps) {
  std::vector<at::Tensor> sums;
  const at::Tensor dense = at::zeros({2}, at::kDouble);
  for (const CompressedUnit& unit : units) {
    const at::Tensor of_tensors = unit.sum_by_tensor(
        [&](kernels::SumPair* of_chunks) { unit.launch(kernels::SumVariance{unit.view(), of_chunks}); });
    sums.push_back(of_tensors.cpu());
    if (unit.unit().set().kind == params::ParamSet::Kind::kDense) dense.add_(sums.back().sum(0));
  }
  const at::Tensor last_resort = mean_variance(dense, at::zeros({}, at::kDouble));
  for (std::size_t i = 0; i < units.size(); ++i) {
    const at::Tensor means = mean_variance(sums[i], mean_variance(sums[i].sum(0), last_resort));
    const at::Tensor floors =
        ((means * correction).sqrt() * kFloorShare).to(units[i].preconditioner().device(), at::kFloat);
    units[i].launch(kernels::MakePreconditioner{units[i].view(), data_of<float>(floors),
                                                static_cast<float>(correction), static_cast<float>(eps)});
  }
}

}  // namespace dstrain::compress
