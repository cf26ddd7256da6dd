#include "train/restore.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "comm/tensors.h"
#include "compress/exchange_schedule.h"
#include "job/weights.h"
#include "train/checkpoint_part.h"
#include "zero/checkpoint_slice.h"

namespace dstrain::train {
namespace {

using checkpoint::Reader;
using checkpoint::RunState;

/// The checkpoint's tensor for one of the model's, or null.
using Lookup = std::function<const checkpoint::SavedTensor*(const std::string& name)>;

bool has_moments(const checkpoint::SavedTensor* saved) { return saved != nullptr && saved->has_moments; }

/// How to correct a unit's saved variance when the unit changes between a compressed optimizer and the plain
/// one.
struct VarianceFix {
  /// Rescales the variance, since the two count other numbers of steps for its bias correction.
  float factor = 1;
  /// Raises the variance to the squared momentum, so that Adam moves no weight by more than the learning
  /// rate. The variance was frozen before compression added noise to the momentum.
  bool covers_momentum = false;
};

/// Consecutive elements of one of a tensor's arrays, as one worker saved them.
struct SavedRun {
  const Reader& reader;
  const std::string& tensor;
  std::int64_t first;
  std::int64_t worker;

  void read(const std::string& array, std::span<float> values) const {
    reader.read(array, tensor, first, values, worker);
  }
};

void fix_variance(const VarianceFix& fix, const SavedRun& saved, std::span<float> variance) {
  if (fix.factor != 1) std::ranges::for_each(variance, [&](float& v) { v *= fix.factor; });
  if (!fix.covers_momentum) return;
  std::vector<float> momentum(variance.size());
  saved.read(saved.reader.manifest().moments.front(), momentum);
  std::ranges::transform(variance, momentum, variance.begin(),
                         [](float v, float m) { return std::max(v, m * m); });
}

/// The saved worker that this rank's goes on from. If there are more workers now, some go on from the same.
std::int64_t predecessor_of(const comm::World& world, const comm::Device& device, const Reader& reader) {
  return device.groups().mesh().across_workers().index_of(world.rank()) % reader.manifest().worker_count();
}

/// The correction on resuming. A unit is compressed only if several ranks train it, which may change with the
/// rank count.
VarianceFix fix_on_resume(const config::Config& config, const checkpoint::Manifest& saved,
                          const zero::Unit& unit) {
  const bool holds_experts = unit.set().kind == params::ParamSet::Kind::kExperts;
  const std::int64_t ranks_in_copy = std::max(saved.group_size, holds_experts ? saved.ep_size : 1);
  const bool was_compressed =
      saved.ranks / saved.worker_count() > ranks_in_copy || config.debug.force_collectives;
  const bool is_compressed = unit.policy().has_replicas;
  const RunState& state = saved.state;
  if (!config.compression || was_compressed == is_compressed || state.updates == 0) return {};
  const auto bias = [&](bool compressed) {
    const std::int64_t seen =
        compressed ? compress::ExchangeSchedule(config).last_variance_update(state.updates) : state.updates;
    return 1 - std::pow(config.optimizer.beta2, static_cast<double>(state.inherited_updates + seen));
  };
  return {.factor = static_cast<float>(bias(is_compressed) / bias(was_compressed)),
          .covers_momentum = was_compressed && state.frozen_variance};
}

/// Fills the trainable tensors' moments, or DiLoCo's arrays, from those that are saved as `names`.
struct ArrayLoader {
  const Reader& reader;
  Lookup lookup;
  zero::Arrays arrays;
  std::vector<std::string> names;
  std::int64_t worker = 0;
  std::function<VarianceFix(const zero::Unit&)> fix_of = [](const zero::Unit&) { return VarianceFix{}; };

  [[nodiscard]] zero::CheckpointSlice::Visitor filler(const zero::Unit& unit, std::size_t array) const {
    const bool is_shared = arrays == zero::Arrays::kOuter && array == zero::kOuterMomentum;
    return [this, array, is_shared, fix = array > 0 ? fix_of(unit) : VarianceFix{}](
               const params::Segment& segment, const at::Tensor& values) {
      const checkpoint::SavedTensor* tensor = lookup(segment.tensor->name);
      if (!has_moments(tensor)) return;
      job::fill_from_host(values, [&](std::int64_t first, std::span<float> run) {
        const SavedRun saved{reader, tensor->name, segment.first_element + first, is_shared ? 0 : worker};
        saved.read(names[array], run);
        fix_variance(fix, saved, run);
      });
    };
  }

  void load(const comm::World& world, zero::Units& units, comm::Device& device) const {
    if (names.empty()) return;
    world.together([&] {
      for (zero::Unit* unit : units.training()) {
        std::vector<zero::CheckpointSlice::Visitor> fillers(names.size());
        for (std::size_t array = 0; array < names.size(); ++array) fillers[array] = filler(*unit, array);
        zero::CheckpointSlice(*unit).fill(arrays, fillers);
      }
      units.finish_sweeps();
    });
    for (zero::Unit* unit : units.training()) zero::CheckpointSlice(*unit).all_gather(arrays, device);
  }
};

/// Whether the state that each rank has of its own means something on this layout. If not, it says what is
/// lost.
bool keeps_layout(const comm::World& world, const config::Config& config, const checkpoint::Manifest& saved) {
  const std::int64_t workers = config.diloco ? config.diloco->workers : 1;
  if (saved.ranks == world.size() && saved.worker_count() == workers &&
      saved.ep_size == config.model.moe.ep_size && saved.group_size == config.zero.group_size)
    return true;
  const std::string ranks = fmt::format("{} rank{}", saved.ranks, saved.ranks == 1 ? "" : "s");
  if (config.compression) {
    log::info(
        "the optimizer's error buffers start from zero: they belonged to {} at ep_size {}{}, and mean "
        "nothing "
        "on another layout",
        ranks, saved.ep_size, saved.group_size > 0 ? fmt::format(" in groups of {}", saved.group_size) : "");
  }
  if (config.diloco) {
    log::info(
        "DiLoCo goes on from {} worker{} on {}, with {} on {}. Changes that were on their way go with their "
        "fragment's next message",
        saved.worker_count(), saved.worker_count() == 1 ? "" : "s", ranks, workers, world.size());
  }
  return false;
}

void load_extra_state(const comm::World& world, const job::Job& job, const Reader& reader,
                      const engine::Engine& engine) {
  const checkpoint::Manifest& manifest = reader.manifest();
  const bool has_new_layout = !keeps_layout(world, job.config(), manifest);
  world.together([&] {
    for (const zero::ExtraState& extra : engine.update_strategy().extra_state()) {
      const auto shared = manifest.extra_parts.find(extra.name);
      if (extra.per_rank ? has_new_layout : shared == manifest.extra_parts.end()) continue;
      const std::int64_t part = extra.per_rank ? world.rank() : shared->second;
      const std::string key = checkpoint::key_of_extra(extra.name, extra.per_rank);
      if (!reader.has_extra(part, key, extra.values.numel())) continue;
      job::fill_from_host(extra.values.view(-1), [&](std::int64_t first, std::span<float> run) {
        reader.read_extra(part, key, first, run);
      });
    }
  });
}

bool has_same_optimizer(const Reader& reader, const job::Job& job) {
  return reader.manifest().optimizer == optimizer_family(job.config().optimizer.type) &&
         reader.manifest().moments == optim::Optimizer(job.config().optimizer).moment_names();
}

void load_optimizer(const comm::World& world, const job::Job& job, const Reader& reader,
                    engine::Engine& engine, comm::Device& device) {
  world.together([&] {
    if (!has_same_optimizer(reader, job))
      throw InputError("{} holds the moments of another optimizer than its config names",
                       reader.folder().string());
  });
  const Lookup lookup = [&](const std::string& name) { return reader.find(name); };
  const std::int64_t worker = predecessor_of(world, device, reader);
  ArrayLoader moments{reader, lookup, zero::Arrays::kMoments, reader.manifest().moments, worker};
  moments.fix_of = [&](const zero::Unit& unit) {
    return fix_on_resume(job.config(), reader.manifest(), unit);
  };
  moments.load(world, engine.units(), device);
  ArrayLoader{reader, lookup, zero::Arrays::kOuter, zero::outer_array_names(job.config()), worker}.load(
      world, engine.units(), device);
  load_extra_state(world, job, reader, engine);
  reader.close_parts();
}

/// Loads the moments of train.init_from. Returns how many updates they have seen, for Adam's bias correction,
/// or 0 if any starts at zero: its first updates would otherwise be several times too large.
std::int64_t inherit_moments(const comm::World& world, const job::Job& job, engine::Engine& engine,
                             comm::Device& device) {
  const checkpoint::PretrainedWeights* start =
      job.config().model.lora.is_on() ? job.adapter_weights() : job.weights();
  DS_ASSERT(start != nullptr);
  const checkpoint::PretrainedWeights& weights = *start;
  if (weights.checkpoint() == nullptr) return 0;  // An adapter's folder has no moments.
  const Reader& reader = *weights.checkpoint();
  if (!has_same_optimizer(reader, job)) {
    log::warn("train.init_from gives only its weights: its moments are {}'s, which this optimizer cannot use",
              reader.manifest().optimizer);
    return 0;
  }
  const Lookup lookup = [&](const std::string& name) {
    return weights.has(name) ? reader.find(weights.stored_name(name)) : nullptr;
  };
  ArrayLoader moments{reader, lookup, zero::Arrays::kMoments, reader.manifest().moments};
  moments.fix_of = [&](const zero::Unit&) {
    return VarianceFix{.covers_momentum = reader.manifest().state.frozen_variance};
  };
  moments.load(world, engine.units(), device);
  reader.close_parts();
  std::vector<std::string> fresh;
  for (const zero::Unit* unit : engine.units().training()) {
    for (const params::Segment& whole : unit->layout().segments_of_all_holdings()) {
      if (!whole.tensor->frozen && !has_moments(lookup(whole.tensor->name)))
        fresh.push_back(whole.tensor->name);
    }
  }
  const RunState& state = reader.manifest().state;
  log::info("optimizer state: from step {} of train.init_from{}", state.step,
            fresh.empty() ? "" : ", but for " + checkpoint::summarize_names(fresh));
  return fresh.empty() ? state.updates + state.inherited_updates : 0;
}

}  // namespace

RunState restore_optimizer(const comm::World& world, const job::Job& job, const Reader* resumed,
                           engine::Engine& engine, comm::Device& device) {
  const config::LossScale& scale = job.config().precision.loss_scale;
  RunState state{.hysteresis_left = scale.hysteresis, .loss_scale = scale.initial};
  if (resumed != nullptr) {
    load_optimizer(world, job, *resumed, engine, device);
    state = resumed->manifest().state;
  } else if (job.config().train.init_from) {
    state.inherited_updates = inherit_moments(world, job, engine, device);
  }
  std::vector<RunState> saved = std::exchange(state.workers, {});
  if (saved.empty()) saved = {state};
  const std::int64_t workers = device.groups().mesh().across_workers().size();
  for (std::int64_t worker = 0; worker < workers; ++worker) {
    RunState& own = state.workers.emplace_back(saved[worker % saved.size()]);
    if (!scale.dynamic) own.loss_scale = scale.initial;
  }
  return state;
}

}  // namespace dstrain::train
