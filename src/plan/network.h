#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "comm/collective.h"
#include "comm/mesh.h"

namespace dstrain::plan {

/// A model of the network: hosts on a switch that is never the limit, each with one link to it. Inside a
/// host, each rank has a link of its own to the others.
struct Network {
  /// What TCP over Ethernet leaves of a link, after headers and acknowledgements.
  static constexpr double kPayloadShare = 0.93;
  static constexpr double kHopSeconds = 10e-6;
  /// A link whose speed is not known costs only its latency.
  static constexpr double kUnknown = std::numeric_limits<double>::infinity();

  double bytes_per_s = kUnknown;  ///< Of a host's link, in each direction.
  std::int64_t ranks_per_host = 1;
  /// NCCL sums and gathers round a ring, which leaves a host once. Over MPI each rank sends to every other.
  bool has_rings = false;
  double inside_bytes_per_s = kUnknown;  ///< Of a rank's link, in each direction.

  [[nodiscard]] bool knows_link() const { return std::isfinite(bytes_per_s); }
  [[nodiscard]] bool knows_inside() const { return std::isfinite(inside_bytes_per_s); }

  // These two are of a collective in which each rank sends `bytes`, while all parallel groups do the same.

  /// What all the ranks of one host send to other hosts.
  [[nodiscard]] double bytes_leaving_host(comm::Collective kind, const comm::RankGroup& group,
                                          std::int64_t bytes) const {
    const double members = group.members_among(ranks_per_host);
    if (members == static_cast<double>(group.size())) return 0;
    const double share = is_ring(kind) ? 1 / members : 1 - share_on_host(group);
    return share * static_cast<double>(ranks_per_host) * static_cast<double>(bytes);
  }

  /// The two kinds of link work at once, so the slower decides.
  [[nodiscard]] double seconds(comm::Collective kind, const comm::RankGroup& group,
                               std::int64_t bytes) const {
    const double members = group.members_among(ranks_per_host);
    const double share_inside = members == 1 ? 0 : is_ring(kind) ? 1 : share_on_host(group);
    // Where latency matters NCCL takes an all-reduce up and down a tree. The others visit each host in turn.
    const double hosts = std::ceil(static_cast<double>(group.size()) / members);
    const double hops = kind == comm::Collective::kAllReduce ? 2 * std::ceil(std::log2(hosts)) : hosts - 1;
    return std::max(bytes_leaving_host(kind, group, bytes) / (bytes_per_s * kPayloadShare),
                    share_inside * static_cast<double>(bytes) / inside_bytes_per_s) +
           hops * kHopSeconds;
  }

 private:
  [[nodiscard]] bool is_ring(comm::Collective kind) const {
    return has_rings && kind != comm::Collective::kAllToAll;
  }
  /// Of a rank's peers in `group`.
  [[nodiscard]] double share_on_host(const comm::RankGroup& group) const {
    return (group.members_among(ranks_per_host) - 1) / static_cast<double>(group.size() - 1);
  }
};

}  // namespace dstrain::plan
