#pragma once

#include <functional>
#include <span>

#include "kernels/one_bit.h"
#include "zero/unit.h"

namespace dstrain::compress {

/// A unit that a compressed optimizer updates. Its shard is on the device, and has a preconditioner: the
/// root of its variance, which is held fixed between refreshes.
class CompressedUnit {
 public:
  CompressedUnit(zero::Unit& unit, comm::Device& device);

  [[nodiscard]] const zero::Unit& unit() const { return *unit_; }
  [[nodiscard]] const optim::Shard& shard() const { return *unit_->shard_on_device(); }
  [[nodiscard]] const at::Tensor& preconditioner() const { return preconditioner_; }
  /// The ranks that hold the shard. Its gradient is a share of their sum, and times this it is a sample of
  /// the mean.
  [[nodiscard]] float replicas() const { return static_cast<float>(unit_->replicas().size()); }
  [[nodiscard]] kernels::OneBitView view() const;
  /// Has `measure` write two sums for each chunk, and adds them up over the chunks of all shards. Returns
  /// doubles on the device, a `kernels::SumPair` for each tensor of the set. Collective.
  [[nodiscard]] at::Tensor sum_by_tensor(
      const std::function<void(kernels::SumPair* of_chunks)>& measure) const;

  template <class Kernel>
  void launch(const Kernel& kernel) const {
    kernels::launch(stream_, kernel);
  }

 private:
  zero::Unit* unit_;
  comm::Device* device_;
  at::Tensor preconditioner_;
  kernels::Stream stream_;
};

/// Makes the preconditioners from the variances, which `correction` multiplies, and from nothing else.
/// Collective.
void make_preconditioners(std::span<const CompressedUnit> units, double correction, double eps);

}  // namespace dstrain::compress
