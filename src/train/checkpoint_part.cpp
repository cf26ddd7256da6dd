#include "train/checkpoint_part.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "comm/tensors.h"
#include "zero/checkpoint_slice.h"

namespace dstrain::train {
namespace {

/// The manifest's entry for a tensor: which parts hold it, from `first_part` on, in slices of `each`
/// elements. `whole` counts through the buffers of the expert-parallel ranks, concatenated. Ranks r and r +
/// `holdings` hold the same experts.
checkpoint::SavedTensor describe(const params::Segment& whole, const zero::Unit& unit,
                                 std::int64_t first_part, std::int64_t each, std::int64_t holdings) {
  const std::int64_t offset = whole.offset % unit.size();
  return {.name = whole.tensor->name,
          .shape = whole.tensor->shape,
          .has_moments = unit.trains() && !whole.tensor->frozen,
          .cut = {.first_part = first_part + offset / each * holdings + whole.offset / unit.size(),
                  .part_step = holdings,
                  .head = std::min(whole.count, each - offset % each),
                  .each = each}};
}

/// The names of what `worker` saves of a unit, by their numbers in `Unit::read`. What all of DiLoCo's workers
/// share is the first one's to save.
std::map<std::size_t, std::string> arrays_saved_by(std::int64_t worker, const zero::Unit& unit,
                                                   const config::Config& config) {
  std::map<std::size_t, std::string> arrays;
  if (worker == 0) arrays[0] = "";
  if (!unit.trains()) return arrays;
  std::size_t number = 0;
  for (const std::string& name : optim::Optimizer(config.optimizer).moment_names()) arrays[++number] = name;
  const std::size_t outer_momentum = number + 1 + zero::kOuterMomentum;
  for (const std::string& name : zero::outer_array_names(config)) arrays[++number] = name;
  if (worker > 0) arrays.erase(outer_momentum);
  return arrays;
}

}  // namespace

std::string optimizer_family(config::Optimizer::Type type) {
  using Type = config::Optimizer::Type;
  if (type == Type::kSgd) return "sgd";
  if (type == Type::kLion) return "lion";
  if (type == Type::kAdagrad) return "adagrad";
  return type == Type::kMuon ? "muon" : "adam";
}

CheckpointPart::CheckpointPart(const comm::World& world, const job::Job& job, engine::Engine& engine,
                               comm::Device& device, bool takes_snapshot)
    : device_(&device),
      manifest_{.data_fingerprint = job.task().fingerprint(tasks::Split::kTrain),
                .ranks = world.size(),
                .ep_size = device.groups().expert_parallel().size(),
                .group_size = job.config().zero.group_size,
                .optimizer = optimizer_family(job.config().optimizer.type),
                .moments = optim::Optimizer(job.config().optimizer).moment_names()} {
  for (std::int64_t number = 0; zero::Unit* unit : engine.units().checkpointed())
    add_unit(*unit, number++, job.config(), world.rank());
  add_extra_state(world, engine);
  // The memory is pinned at start-up, since that takes seconds and may fail.
  if (takes_snapshot)
    world.together([&] { copy_ = device.host_memory(count_, DType::kFloat32, /*pinned=*/true); });
}

// Under hybrid sharding the groups take turns to write a unit, so that all hosts share the work. Parts are
// counted within a worker.
void CheckpointPart::add_unit(zero::Unit& unit, std::int64_t number, const config::Config& config, int rank) {
  const comm::Mesh& mesh = device_->groups().mesh();
  const std::int64_t part = mesh.worker().index_of(rank);
  const zero::CheckpointSlice share(unit);
  const std::int64_t holdings = unit.spec().experts_held > 0 ? manifest_.ep_size : 1;
  const std::int64_t writers = unit.size() / share.size() * holdings;
  const std::int64_t first_part = number % share.copies() * writers;

  const std::size_t first = manifest_.tensors.size();
  const std::vector<params::Segment> wholes = unit.layout().segments_of_all_holdings();
  manifest_.tensors.resize(first + wholes.size());
  const std::span<checkpoint::SavedTensor> tensors = std::span(manifest_.tensors).subspan(first);
  for (const params::Segment& whole : wholes)
    tensors[whole.number] = describe(whole, unit, first_part, share.size(), holdings);
  if (part < first_part || part >= first_part + writers) return;

  // Checks that this rank writes exactly what the manifest says of it, rather than leave a resume to find
  // out.
  const auto is_here = [&](const checkpoint::SavedTensor& saved) { return saved.slice_in(part).has_value(); };
  DS_ASSERT(std::ranges::count_if(tensors, is_here) == std::ssize(share.segments()));
  const std::int64_t worker = mesh.across_workers().index_of(rank);
  for (const auto& [array, name] : arrays_saved_by(worker, unit, config)) {
    sources_.emplace_back([share, which = array](const Sink& sink) {
      share.visit(which, [&](const params::Segment& /*segment*/, const at::Tensor& values) { sink(values); });
    });
    for (const params::Segment& segment : share.segments()) {
      const checkpoint::SavedTensor& saved = tensors[segment.number];
      const checkpoint::Slice slice{part, segment.first_element, segment.count};
      DS_ASSERT(saved.slice_in(part) == slice);
      if (array > 0 && !saved.has_moments) continue;
      entries_.push_back({checkpoint::key_of(name, saved.name, worker), saved.shape_of(slice)});
      count_ += segment.count;
    }
  }
}

// What several ranks have is written by the first of them. The first `ep_size` ranks hold everything.
void CheckpointPart::add_extra_state(const comm::World& world, const engine::Engine& engine) {
  const std::vector<zero::ExtraState> extras = engine.update_strategy().extra_state();
  std::string own_names;
  for (const zero::ExtraState& extra : extras) {
    if (!extra.per_rank && world.rank() < manifest_.ep_size) own_names += extra.name + "\n";
  }
  const std::vector<std::string> names_of_ranks = world.all_gather(own_names);
  for (std::int64_t rank = 0; rank < manifest_.ep_size; ++rank) {
    std::istringstream names(names_of_ranks[rank]);
    for (std::string name; std::getline(names, name);) manifest_.extra_parts.emplace(name, rank);
  }
  for (const zero::ExtraState& extra : extras) {
    if (!extra.per_rank && manifest_.extra_parts.at(extra.name) != world.rank()) continue;
    const at::Tensor values = extra.values.view(-1);
    entries_.push_back({checkpoint::key_of_extra(extra.name, extra.per_rank), {values.numel()}});
    sources_.emplace_back([values](const Sink& sink) { sink(values); });
    count_ += values.numel();
  }
}

void CheckpointPart::copy_to_host() {
  std::int64_t done = 0;
  const Sink stage = [&](const at::Tensor& values) {
    copy_.narrow(0, done, values.numel()).copy_(values, /*non_blocking=*/true);
    done += values.numel();
  };
  if (has_snapshot()) std::ranges::for_each(sources_, [&](const auto& read) { read(stage); });
  device_->mark()->wait();
}

void CheckpointPart::write(checkpoint::PartWriter& writer) const {
  device_->adopt_thread();
  const Sink sink = [&](const at::Tensor& values) {
    constexpr std::int64_t kAtOnce = std::int64_t{1} << 21U;
    for (const at::Tensor& piece : values.split(kAtOnce)) {
      const at::Tensor host = piece.cpu();
      writer.write(std::span(data_of<float>(host), host.numel()));
    }
  };
  if (has_snapshot()) return sink(copy_);
  for (const auto& read : sources_) read(sink);
}

}  // namespace dstrain::train
