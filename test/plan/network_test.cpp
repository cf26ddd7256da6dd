#include "plan/network.h"

#include "support/support.h"

namespace dstrain::plan {
namespace {

using comm::Collective;

comm::Mesh mesh(std::int64_t ep_size) {
  config::Config config;
  config.model.moe.ep_size = ep_size;
  return {32, config};
}

/// How many times a rank's bytes cross a link that its host's eight ranks share.
double crossings(Collective kind, const comm::RankGroup& group, bool has_rings) {
  constexpr std::int64_t kBytes = 1'000'000;  // Over so slow a link, latency is nothing.
  return Network{1 / Network::kPayloadShare, 8, has_rings}.seconds(kind, group, kBytes) / kBytes;
}

TEST_CASE("a ring leaves a host once, and messages to each rank leave it once for each rank elsewhere") {
  CHECK(crossings(Collective::kAllReduce, mesh(1).world(), true) == doctest::Approx(1));
  CHECK(crossings(Collective::kAllToAll, mesh(1).world(), true) == doctest::Approx(8 * 24 / 31.0));
  CHECK(crossings(Collective::kAllGather, mesh(1).world(), false) == doctest::Approx(8 * 24 / 31.0));
}

TEST_CASE("experts on one host cost nothing, and their replicas' rings share its link") {
  CHECK(crossings(Collective::kAllToAll, mesh(8).expert_parallel(), true) == 0);
  CHECK(crossings(Collective::kAllReduce, mesh(8).holders_of_experts().all(), true) == doctest::Approx(8));
  CHECK(crossings(Collective::kAllReduce, mesh(2).holders_of_experts().all(), true) == doctest::Approx(2));
}

TEST_CASE("the slower of a host's link and the links inside it decides") {
  const auto seconds = [](const comm::RankGroup& group, double between, double inside) {
    return Network{between / Network::kPayloadShare, 8, true, inside}.seconds(Collective::kAllGather, group,
                                                                              1000);
  };
  CHECK(seconds(mesh(8).expert_parallel(), 1, 10) == doctest::Approx(100));
  CHECK(seconds(mesh(1).world(), 1, 10) == doctest::Approx(1000));
  CHECK(seconds(mesh(1).world(), 10, 1) == doctest::Approx(1000));
}

}  // namespace
}  // namespace dstrain::plan
