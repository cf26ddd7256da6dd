#pragma once

#include <vector>

#include "plan/estimate.h"
#include "zero/policy.h"

namespace dstrain::plan {

/// The sizes of a `zero::Unit`.
struct Unit {
  params::ParamSet::Kind kind;
  zero::Policy policy;
  std::int64_t group;
  std::int64_t size;
  bool trains;
  std::size_t first_block;
  std::size_t last_block;
  std::int64_t tensors = 0;      ///< With other ranks' experts.
  std::int64_t matrix_size = 0;  ///< The elements of its largest matrix that trains, if it has any,
  std::int64_t matrix_side = 0;  ///< and the shorter side of that.

  [[nodiscard]] std::int64_t shard() const { return policy.shards ? size / group : size; }
  [[nodiscard]] bool sends_gradients() const { return trains && policy.communicates; }
  /// The bytes of signs and scales for one rank's part of it.
  [[nodiscard]] std::int64_t sign_message() const;
};

/// A job in one layout, as the engine would cut it up on one rank. It refers to `config` and `workload`.
struct Anatomy {
  Anatomy(const config::Config& layout, const Workload& job);

  [[nodiscard]] std::vector<models::BlockFootprint> trace(const params::BatchShape& batch,
                                                          bool training) const;
  [[nodiscard]] bool recomputes(std::size_t block) const {
    return config.recomputes && block >= first_training_block && block + 1 < blocks.size();
  }

  const config::Config& config;
  const Workload& workload;
  std::vector<Unit> units;
  params::BatchShape shape;                    ///< The largest of training,
  std::vector<models::BlockFootprint> blocks;  ///< and what that takes.
  std::size_t first_training_block;
};

}  // namespace dstrain::plan
