#include "comm/mesh.h"

#include <set>

#include "support/support.h"

namespace dstrain::test {
namespace {

using comm::Mesh;
using comm::RankGroup;
using Ranks = std::vector<std::int64_t>;

/// The group that `rank` is in, by index.
Ranks members(const RankGroup& group, std::int64_t rank) {
  const RankGroup others = group.complement();
  Ranks found(group.size(), -1);
  for (std::int64_t other = 0; other < group.size() * others.size(); ++other) {
    if (others.index_of(other) == others.index_of(rank)) found.at(group.index_of(other)) = other;
  }
  return found;
}

config::Config with_ep_size(std::int64_t size) {
  config::Config config;
  config.model.moe.ep_size = size;
  return config;
}

TEST_CASE("experts are spread over consecutive ranks, and replicated across those runs") {
  const Mesh mesh(6, with_ep_size(2));
  CHECK(members(mesh.world(), 3) == Ranks{0, 1, 2, 3, 4, 5});
  CHECK(members(mesh.expert_parallel(), 3) == Ranks{2, 3});
  CHECK(members(mesh.holders_of_experts().all(), 3) == Ranks{1, 3, 5});
  CHECK(Mesh::fewest_ranks(with_ep_size(2)) == 2);
}

TEST_CASE("workers are runs of ranks, and sharding groups are runs within those") {
  config::Config config = with_ep_size(2);
  config.zero.group_size = 4;
  config.diloco = {.workers = 2};
  const Mesh mesh(16, config);
  CHECK(members(mesh.worker(), 13) == Ranks{8, 9, 10, 11, 12, 13, 14, 15});
  CHECK(members(mesh.across_workers(), 13) == Ranks{5, 13});
  CHECK(members(mesh.holders_of_dense().sharding, 13) == Ranks{12, 13, 14, 15});
  CHECK(members(mesh.holders_of_dense().replicas, 13) == Ranks{9, 13});
  CHECK(members(mesh.holders_of_experts().sharding, 13) == Ranks{13, 15});
  CHECK(members(mesh.holders_of_experts().all(), 13) == Ranks{9, 11, 13, 15});
  CHECK(Mesh::fewest_ranks(config) == 8);
}

TEST_CASE("experts may be spread over several sharding groups") {
  config::Config config = with_ep_size(4);
  config.zero.group_size = 2;
  const Mesh mesh(8, config);
  CHECK(members(mesh.expert_parallel(), 5) == Ranks{4, 5, 6, 7});
  CHECK(members(mesh.holders_of_dense().sharding, 5) == Ranks{4, 5});
  CHECK(members(mesh.holders_of_dense().replicas, 5) == Ranks{1, 3, 5, 7});
  CHECK(members(mesh.holders_of_experts().sharding, 5) == Ranks{5});
  CHECK(members(mesh.holders_of_experts().replicas, 5) == Ranks{1, 5});
}

TEST_CASE("a group may span any axes, whether or not they are neighbours") {
  const Mesh mesh(12, {{"worker", 2}, {"data", Mesh::kRest}, {"shard", 2}});
  CHECK(members(mesh.over({"data"}), 9) == Ranks{7, 9, 11});
  CHECK(members(mesh.over({"data", "shard"}), 9) == Ranks{6, 7, 8, 9, 10, 11});
  CHECK(members(mesh.over({"shard", "worker"}), 9) == Ranks{2, 3, 8, 9});
  CHECK(members(mesh.over({}), 9) == Ranks{9});
  CHECK_THROWS(static_cast<void>(mesh.over({"pipeline"})));
}

TEST_CASE("groups of the same ranks are equal, so that they share a communicator") {
  const Mesh dense(4, with_ep_size(1));
  CHECK(std::set{dense.world(), dense.holders_of_experts().all()}.size() == 1);
  const Mesh square(4, with_ep_size(2));
  CHECK(std::set{square.world(), square.holders_of_experts().all(), square.expert_parallel()}.size() == 3);
}

TEST_CASE("a host has fewer of a group's members the further apart they are") {
  const Mesh mesh(32, with_ep_size(4));
  CHECK(mesh.world().members_among(8) == 8);
  CHECK(mesh.expert_parallel().members_among(8) == 4);
  CHECK(mesh.holders_of_experts().all().members_among(8) == 2);
  CHECK(mesh.holders_of_experts().all().members_among(2) == 1);
}

TEST_CASE("axes that do not multiply to the ranks are refused by name") {
  CHECK(input_error_of([] { static_cast<void>(Mesh(4, with_ep_size(3))); }) ==
        "4 ranks cannot be arranged as expert 3");
  CHECK_CONTAINS(input_error_of([] { static_cast<void>(Mesh(4, {{"a", 2}, {"b", 4}})); }), "a 2 x b 4");
  CHECK_CONTAINS(input_error_of([] { static_cast<void>(Mesh(4, {{"a", 0}, {"b", Mesh::kRest}})); }), "a 0");
  CHECK_CONTAINS(input_error_of([] { static_cast<void>(Mesh(4, {{"a", -2}, {"b", -2}})); }), "a -2");
}

}  // namespace
}  // namespace dstrain::test
