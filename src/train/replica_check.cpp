#include "train/replica_check.h"

#include <algorithm>
#include <map>

#include "base/hash.h"
#include "checkpoint/pretrained.h"

namespace dstrain::train {
namespace {

/// Sums over some of a unit's buffers, which must hold the same bits on all the ranks of a group.
struct Checksum {
  const zero::Unit* unit;
  comm::RankGroup ranks;
  std::vector<at::Tensor> sums;
};

/// Adds up the bits as integers, which is exact in any order and runs at the speed of memory. Each of `parts`
/// has a sum of its own, so parts that changed places show too.
at::Tensor sum_bits(const at::Tensor& buffer, std::int64_t parts) {
  return buffer.view(at::kLong).view({parts, -1}).sum(1);
}

/// Of the arrays from `first` to `last`, as `Unit::read` counts them.
Checksum sum_state(const zero::Unit& unit, const comm::RankGroup& ranks, std::size_t first,
                   std::size_t last) {
  Checksum checksum{&unit, ranks};
  for (std::size_t array = first; array <= last; ++array) {
    for (const zero::Piece piece : zero::cut_into_pieces(unit.spec().shard_size, unit.spec().piece_size))
      checksum.sums.push_back(sum_bits(unit.read(array, piece), 1));
  }
  return checksum;
}

// DiLoCo's workers have the same shared weights, but moments of their own.
std::vector<Checksum> checksums_of(zero::Units& units, const comm::Mesh& mesh, int moment_count) {
  std::vector<Checksum> all;
  for (const zero::Unit& unit : units) {
    const zero::UnitSpec& spec = unit.spec();
    const comm::RankGroup owners = spec.replicas.joined_with(mesh.across_workers());
    if (spec.holder_count > 1 && !spec.policy.weights_double_buffered) {
      all.push_back(
          {&unit, owners.joined_with(spec.sharding), {sum_bits(unit.whole_weights(), spec.holder_count)}});
    }
    if (owners.size() > 1 && !unit.set().gather_only) all.push_back(sum_state(unit, owners, 0, 0));
    if (spec.replicas.size() > 1 && unit.trains() && moment_count > 0)
      all.push_back(sum_state(unit, spec.replicas, 1, moment_count));
  }
  return all;
}

std::uint64_t hash_of(const Checksum& checksum) {
  const at::Tensor host = at::cat(checksum.sums).cpu();
  return hash_bytes({static_cast<const std::byte*>(host.data_ptr()), host.nbytes()});
}

/// A rank whose hash differs from that of most of its group, and one of those others.
std::optional<std::pair<std::size_t, std::size_t>> find_odd_rank(const std::vector<std::uint64_t>& hashes,
                                                                 const comm::RankGroup& group) {
  const comm::RankGroup others = group.complement();
  std::vector<std::vector<std::size_t>> groups(others.size());
  for (std::int64_t rank = 0; rank < std::ssize(hashes); ++rank)
    groups[others.index_of(rank)].push_back(rank);
  for (const std::vector<std::size_t>& ranks : groups) {
    std::map<std::uint64_t, int> counts;
    for (const std::size_t rank : ranks) ++counts[hashes[rank]];
    if (counts.size() == 1) continue;
    const std::size_t usual = std::ranges::max(ranks, {}, [&](auto rank) { return counts[hashes[rank]]; });
    return {{*std::ranges::find_if(ranks, [&](auto rank) { return hashes[rank] != hashes[usual]; }), usual}};
  }
  return std::nullopt;
}

std::string names_in(const zero::Unit& unit) {
  std::vector<std::string> names;
  for (const params::Segment& whole : unit.layout().segments_of_all_holdings())
    names.push_back(whole.tensor->name);
  return checkpoint::summarize_names(names);
}

}  // namespace

void check_replicas(const comm::World& world, const config::Config& config, engine::Engine& engine,
                    comm::Device& device, std::int64_t step) {
  if (world.size() == 1) return;
  const std::vector<Checksum> checksums =
      checksums_of(engine.units(), device.groups().mesh(), optim::Optimizer(config.optimizer).moment_count());
  device.mark()->wait();
  std::vector<std::uint64_t> own(checksums.size());
  std::ranges::transform(checksums, own.begin(), hash_of);
  const auto of_ranks = world.all_gather(own);
  for (std::size_t index = 0; index < checksums.size(); ++index) {
    std::vector<std::uint64_t> hashes(world.size());
    std::ranges::transform(of_ranks, hashes.begin(), [&](const auto& all) { return all[index]; });
    const auto found = find_odd_rank(hashes, checksums[index].ranks);
    if (!found) continue;
    const auto [odd, usual] = *found;
    const std::vector<std::string> hosts = world.all_gather(world.host());
    throw comm::AgreedError(
        ExitStatus::kFailed,
        fmt::format(
            "replicas have drifted apart by step {}, which was therefore not saved: rank {} on {} differs "
            "from rank {} on {} in {}. Suspect its memory or its network, or hardware of another kind. The "
            "same command goes on from the last checkpoint",
            step, odd, hosts[odd], usual, hosts[usual], names_in(*checksums[index].unit)));
  }
}

}  // namespace dstrain::train
