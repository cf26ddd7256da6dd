#pragma once

#include "comm/group.h"

namespace dstrain::zero {

/// How a flat buffer is divided over a group: in equal shards, or whole on every rank.
///
/// A rank's index never leaves this class, and no function takes one. A rank has a different index in each
/// group that it belongs to, and so cannot use one group's to cut another's buffer.
class Partition {
 public:
  Partition(comm::Group& group, bool sharded) : group_(&group), sharded_(sharded) {}

  [[nodiscard]] bool is_sharded() const { return sharded_; }
  [[nodiscard]] comm::Group& group() const { return *group_; }
  [[nodiscard]] std::int64_t parts() const { return sharded_ ? group_->size() : 1; }

  [[nodiscard]] at::Tensor mine(const at::Tensor& flat) const { return sharded_ ? group_->mine(flat) : flat; }
  [[nodiscard]] std::int64_t first_of_mine(std::int64_t size) const {
    return sharded_ ? group_->first_of_mine(size) : 0;
  }
  [[nodiscard]] std::int64_t size_of_mine(std::int64_t size) const {
    return sharded_ ? size / group_->size() : size;
  }

  /// Writes the sum of the shards' `mine(flat)` to `out`. That is `mine(flat)` itself, or if it is sharded
  /// may be another buffer. For the side stream.
  void reduce(const at::Tensor& flat, const at::Tensor& out) const {
    if (sharded_) group_->reduce_scatter(flat, out);
  }

  /// Completes `flat` from each rank's `mine(flat)`. For the side stream.
  void gather(const at::Tensor& flat) const {
    if (sharded_) group_->all_gather(flat);
  }

 private:
  comm::Group* group_;
  bool sharded_;
};

}  // namespace dstrain::zero
