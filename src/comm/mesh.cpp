#include "comm/mesh.h"

#include <algorithm>
#include <functional>
#include <span>
#include <string>

#include "base/error.h"

namespace dstrain::comm {
namespace {

constexpr std::string_view kWorkerAxis = "worker";
constexpr std::string_view kReplicaAxis = "replica";
constexpr std::string_view kShardAxis = "shard";
// Experts may be spread over more ranks than a sharding group has, so they have an axis on each side of it.
constexpr std::string_view kOuterExpertAxis = "outer expert";
constexpr std::string_view kExpertAxis = "expert";

std::vector<Mesh::Axis> axes_of(const config::Config& config) {
  const std::int64_t group = config.zero.group_size;
  const std::int64_t experts = config.model.moe.ep_size;
  const std::int64_t experts_in_group = group > 0 ? std::min(experts, group) : experts;
  return {{kWorkerAxis, config.diloco ? config.diloco->workers : 1},
          {kReplicaAxis, group > 0 ? Mesh::kRest : 1},
          {kOuterExpertAxis, experts / experts_in_group},
          {kShardAxis, group > 0 ? group / experts_in_group : Mesh::kRest},
          {kExpertAxis, experts_in_group}};
}

std::int64_t product_of_given_sizes(std::span<const Mesh::Axis> axes) {
  std::int64_t product = 1;
  for (const Mesh::Axis& axis : axes) product *= axis.size == Mesh::kRest ? 1 : axis.size;
  return product;
}

}  // namespace

std::int64_t RankGroup::size() const {
  std::int64_t product = 1;
  for (const Dimension& dimension : inside_) product *= dimension.size;
  return product;
}

std::int64_t RankGroup::index_of(std::int64_t rank) const {
  std::int64_t index = 0;
  for (const auto [count, stride] : inside_) index = index * count + rank / stride % count;
  return index;
}

RankGroup RankGroup::complement() const {
  RankGroup other = *this;
  other.inside_.swap(other.outside_);
  return other;
}

RankGroup RankGroup::joined_with(const RankGroup& other) const {
  RankGroup both = *this;
  for (const Dimension& dimension : other.inside_) {
    if (std::erase(both.outside_, dimension) > 0) both.inside_.push_back(dimension);
  }
  std::ranges::sort(both.inside_, std::greater(), &Dimension::stride);
  return both;
}

double RankGroup::members_among(std::int64_t ranks) const {
  double members = 1;
  for (const auto [count, stride] : inside_)
    members *=
        std::clamp(static_cast<double>(ranks) / static_cast<double>(stride), 1.0, static_cast<double>(count));
  return members;
}

Mesh::Mesh(std::int64_t ranks, std::vector<Axis> axes) : axes_(std::move(axes)) {
  const std::int64_t given = product_of_given_sizes(axes_);
  const auto rest = std::ranges::find(axes_, kRest, &Axis::size);
  if (rest != axes_.end() && given > 0) rest->size = std::max<std::int64_t>(1, ranks / given);
  if (product_of_given_sizes(axes_) == ranks && std::ranges::min(axes_, {}, &Axis::size).size > 0) return;
  std::string shape;
  for (const Axis& axis : axes_) {
    if (axis.size != 1) shape += fmt::format("{}{} {}", shape.empty() ? "" : " x ", axis.name, axis.size);
  }
  throw InputError("{} ranks cannot be arranged as {}", ranks, shape);
}

Mesh::Mesh(std::int64_t ranks, const config::Config& config) : Mesh(ranks, axes_of(config)) {}

std::int64_t Mesh::fewest_ranks(const config::Config& config) {
  return product_of_given_sizes(axes_of(config));
}

RankGroup Mesh::over(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) DS_ASSERT(std::ranges::count(axes_, name, &Axis::name) == 1);
  RankGroup group;
  std::int64_t stride = product_of_given_sizes(axes_);
  for (const Axis& axis : axes_) {
    stride /= axis.size;
    if (axis.size > 1)
      (std::ranges::count(names, axis.name) > 0 ? group.inside_ : group.outside_)
          .push_back({axis.size, stride});
  }
  return group;
}

RankGroup Mesh::across_workers() const { return over({kWorkerAxis}); }

RankGroup Mesh::expert_parallel() const { return over({kOuterExpertAxis, kExpertAxis}); }

Holders Mesh::holders_of_dense() const {
  return {over({kShardAxis, kExpertAxis}), over({kReplicaAxis, kOuterExpertAxis})};
}

Holders Mesh::holders_of_experts() const { return {over({kShardAxis}), over({kReplicaAxis})}; }

std::vector<RankGroup> Mesh::subgroups() const {
  const Holders dense = holders_of_dense();
  const Holders experts = holders_of_experts();
  return {over({}),       worker(),         expert_parallel(), dense.sharding,
          dense.replicas, experts.sharding, experts.replicas};
}

}  // namespace dstrain::comm
