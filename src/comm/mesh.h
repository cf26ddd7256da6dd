#pragma once

#include <compare>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "config/config.h"

/// How the ranks of a job are arranged. It needs no tensors and no ranks, so a plan uses it as training does.
namespace dstrain::comm {

/// The ranks that differ only along some axes of a mesh. It describes all the parallel groups of that shape
/// at once: each rank belongs to exactly one of them.
class RankGroup {
 public:
  [[nodiscard]] std::int64_t size() const;
  /// The position of `rank` in its group, whose members are in rank order.
  [[nodiscard]] std::int64_t index_of(std::int64_t rank) const;
  /// The groups over all the other axes. Its `index_of` therefore says which of these groups a rank is in.
  [[nodiscard]] RankGroup complement() const;
  /// The groups over its axes and those of `other`, which is of the same mesh.
  [[nodiscard]] RankGroup joined_with(const RankGroup& other) const;
  /// How many members of a group lie in a run of consecutive `ranks`, such as a host's, on average.
  [[nodiscard]] double members_among(std::int64_t ranks) const;

  auto operator<=>(const RankGroup&) const = default;

 private:
  friend class Mesh;

  struct Dimension {
    std::int64_t size;
    std::int64_t stride;

    auto operator<=>(const Dimension&) const = default;
  };

  // Outermost first. Axes of size 1 are left out, so that groups of the same ranks compare equal.
  std::vector<Dimension> inside_;
  std::vector<Dimension> outside_;
};

/// The ranks of one worker that train the same tensors, as a grid of two groups.
struct Holders {
  RankGroup sharding;  ///< Between them they have each of ZeRO's shards once.
  RankGroup replicas;  ///< They have the same shard. Without hybrid sharding it is a group of one.

  [[nodiscard]] RankGroup all() const { return sharding.joined_with(replicas); }
};

/// The ranks as a grid of named axes, in row-major order: consecutive ranks differ along the last axis. A
/// config's mesh has DiLoCo's workers outermost, then the replicas of hybrid sharding, then shards and
/// experts.
class Mesh {
 public:
  struct Axis {
    std::string_view name;
    std::int64_t size;
  };
  /// The size of the one axis that takes all the ranks that the others leave.
  static constexpr std::int64_t kRest = -1;

  /// Throws InputError unless the axes multiply to `ranks`.
  Mesh(std::int64_t ranks, std::vector<Axis> axes);
  /// The mesh that `config` asks for.
  Mesh(std::int64_t ranks, const config::Config& config);

  /// The number of ranks must be a multiple of this.
  static std::int64_t fewest_ranks(const config::Config& config);

  [[nodiscard]] RankGroup over(std::initializer_list<std::string_view> names) const;

  [[nodiscard]] RankGroup world() const { return over({}).complement(); }
  /// The ranks that sum their gradients: one of DiLoCo's workers, or else the world.
  [[nodiscard]] RankGroup worker() const { return across_workers().complement(); }
  /// The ranks that have the same place in each worker.
  [[nodiscard]] RankGroup across_workers() const;
  /// Ranks that between them hold each expert once.
  [[nodiscard]] RankGroup expert_parallel() const;
  [[nodiscard]] Holders holders_of_dense() const;
  [[nodiscard]] Holders holders_of_experts() const;
  /// The groups that a step communicates in, besides the world. A device connects each as it opens.
  [[nodiscard]] std::vector<RankGroup> subgroups() const;

 private:
  std::vector<Axis> axes_;
};

}  // namespace dstrain::comm
