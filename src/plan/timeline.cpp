#include "plan/timeline.h"

#include <algorithm>
#include <array>
#include <map>

#include "compress/fragments.h"
#include "engine/worker_results.h"
#include "kernels/one_bit.h"
#include "ops/token_exchange.h"
#include "optim/optimizer.h"

namespace dstrain::plan {
namespace {

using comm::Collective;
using compress::Exchange;
using zero::Action;

/// The clocks of the main stream and the side stream, from a moment at which both are idle.
class Timeline {
 public:
  Timeline(const PlannedJob& job, const ComputeTimes& times, const Network& network)
      : job_(job), times_(times), network_(network), slot_free_at_(job.schedule.slots.size()) {}

  StepCost micro_batch(zero::MicroStep at) {
    at_ = at;
    const zero::Schedule& schedule = job_.schedule;
    for (std::size_t block = 0; block < job_.blocks.size(); ++block) {
      issue(schedule.before_forward(block, /*after_update=*/at.first));
      forward(block, schedule.within_forward(block, /*after_update=*/at.first));
    }
    for (std::size_t block = job_.blocks.size(); block-- > schedule.first_training_block;) {
      issue(schedule.before_backward(block));
      if (job_.recomputes(block)) forward(block, {});
      backward(block, schedule.within_backward(block, at));
      issue(schedule.after_backward(block, at));
    }
    return {bytes_, std::max(main_, side_), bytes_leaving_host_};
  }

  StepCost update(Exchange exchange) {
    const bool whole = compress::sends_whole_gradients(exchange);
    if (!whole)
      await({Collective::kAllReduce, job_.mesh.worker(), kernels::kSketchWidth * bytes_of(DType::kBFloat16)});
    await({Collective::kAllReduce, job_.mesh.worker(),
           std::int64_t{sizeof(kernels::StepTotals)} + kDouble * job_.workload.model->step_stat_count});
    const bool sends_signs = !whole && exchange != Exchange::kNothing;
    sends_signs ? exchange_signs() : exchange_between_passes();
    return {bytes_, main_ + (sends_signs ? times_.update_with_signs : times_.update), bytes_leaving_host_};
  }

 private:
  static constexpr std::int64_t kDouble = sizeof(double);
  static constexpr std::int64_t kChunks = ops::TokenExchange::kChunks;

  /// Queues `transfer` on the side stream, and returns when it will be done.
  double submit(const zero::Transfer& transfer) {
    bytes_ += transfer.bytes_sent();
    bytes_leaving_host_ += network_.bytes_leaving_host(transfer.kind, transfer.group, transfer.bytes_sent());
    return side_ = std::max(side_, main_) +
                   network_.seconds(transfer.kind, transfer.group, transfer.bytes_sent());
  }
  void await(const zero::Transfer& transfer) { main_ = submit(transfer); }

  void issue(std::span<const Action> actions) {
    for (const Action action : actions) {
      const zero::UnitSpec& unit = job_.schedule.units[action.unit];
      if (action.kind == Action::Kind::kAwaitWeights)
        main_ = std::max(main_, slot_free_at_[unit.weight_slot]);
      if (action.kind == Action::Kind::kBeginGradient)
        main_ = std::max(main_, slot_free_at_[unit.gradient_slot]);
      for (const zero::Transfer& transfer : job_.schedule.transfers_of(action, at_))
        slot_free_at_[action.kind == Action::Kind::kGather ? unit.weight_slot : unit.gradient_slot] =
            submit(transfer);
    }
  }

  // The next two follow `ops::mixture_of_experts`, and take the experts for two thirds of a block's work.

  void forward(std::size_t block, std::span<const Action> within) {
    const double seconds = times_.blocks.empty() ? 0 : times_.blocks[block].forward;
    if (job_.blocks[block].sent == 0) {
      main_ += seconds;
      return;
    }
    main_ += seconds / 3;
    const std::array arrivals = send_chunks(block);
    issue(within);
    for (const double arrival : arrivals) {
      main_ = std::max(main_, arrival) + 2 * seconds / 3 / kChunks;
      submit(tokens_of(block, kChunks));
    }
    main_ = side_;
  }

  // Each of the experts' four products is a sixth. The first overlaps the arrivals, and the last two the
  // return.
  void backward(std::size_t block, std::span<const Action> within) {
    const double seconds = times_.blocks.empty() ? 0 : times_.blocks[block].backward;
    if (job_.blocks[block].sent == 0) {
      main_ += seconds;
      return;
    }
    for (const double arrival : send_chunks(block)) main_ = std::max(main_, arrival) + seconds / 6 / kChunks;
    main_ += seconds / 6;
    const double returned = submit(tokens_of(block, 1));
    issue(within);
    main_ = std::max(main_ + seconds / 3, returned) + seconds / 3;
  }

  /// One of `parts` equal all-to-alls that take a block's tokens one way.
  [[nodiscard]] zero::Transfer tokens_of(std::size_t block, std::int64_t parts) const {
    const comm::RankGroup group = job_.mesh.expert_parallel();
    return {Collective::kAllToAll, group,
            job_.blocks[block].sent / 2 / parts / (group.size() - 1) * group.size()};
  }

  /// Returns when each will arrive.
  std::array<double, kChunks> send_chunks(std::size_t block) {
    std::array<double, kChunks> arrivals{};
    for (double& arrival : arrivals) arrival = submit(tokens_of(block, kChunks));
    return arrivals;
  }

  /// Sends what LAMB and Muon need of whole tensors between their two passes.
  void exchange_between_passes() {
    using Scope = optim::Optimizer::Scope;
    const Scope scope = optim::Optimizer(job_.config.optimizer).scope();
    std::int64_t tensors = 0;
    bool shards = false;
    for (const zero::UnitSpec& unit : job_.schedule.units) {
      if (!unit.set->trains()) continue;
      for (const params::Param& param : unit.set->params) tensors += std::ssize(param.tensors);
      shards = shards || unit.policy.shards;
      if (scope == Scope::kWholeMatrices && !trained_matrices(unit).empty())
        await({Collective::kAllGather, unit.group(), unit.size * bytes_of(DType::kFloat32)});
    }
    if (scope == Scope::kTensorNorms && shards)
      await({Collective::kAllReduce, job_.mesh.holders_of_dense().sharding, tensors * 2 * kDouble});
  }

  /// Runs one `compress::SignAllReduce` for each group of replicas.
  void exchange_signs() {
    std::map<comm::RankGroup, std::int64_t> messages;
    for (const zero::UnitSpec& unit : job_.schedule.units) {
      if (unit.set->trains() && unit.policy.has_replicas) messages[unit.replicas] += sign_bytes(unit);
    }
    for (const auto& [group, bytes] : messages) {
      await({Collective::kAllToAll, group, bytes});
      await({Collective::kAllGather, group, bytes});
    }
  }

  const PlannedJob& job_;
  const ComputeTimes& times_;
  const Network& network_;
  zero::MicroStep at_;
  std::vector<double> slot_free_at_;
  double main_ = 0;
  double side_ = 0;
  std::int64_t bytes_ = 0;
  double bytes_leaving_host_ = 0;
};

StepCost cost_of(Collective kind, const comm::RankGroup& group, std::int64_t bytes_sent,
                 const Network& network) {
  return {bytes_sent, network.seconds(kind, group, bytes_sent),
          network.bytes_leaving_host(kind, group, bytes_sent)};
}

/// What a round of DiLoCo adds to its inner steps, each of `step_seconds`. It follows `compress::Diloco`: a
/// fragment travels beside training for `delay` steps, and the fragments take turns on the link.
StepCost outer_round(const PlannedJob& job, const config::Diloco& options, double step_seconds,
                     const ComputeTimes& times, const Network& network) {
  const comm::RankGroup workers = job.mesh.across_workers();
  const auto steps = static_cast<double>(options.inner_steps);
  StepCost between;
  StepCost within{.seconds = 2 * times.update};  // Packing the changes, and the outer step.
  double waiting = 0;
  for (const compress::Fragment& fragment : compress::cut_into_fragments(job.schedule, options)) {
    const StepCost exchange =
        cost_of(Collective::kAllToAll, workers, compress::bytes_sent_for(fragment, options), network);
    between.add(exchange);
    waiting += std::max(0.0, exchange.seconds - static_cast<double>(options.delay) * step_seconds);
    for (const zero::UnitSpec* unit : fragment.units) {
      const zero::Transfer mean{Collective::kAllGather, unit->replicas,
                                compress::message_bytes(unit->shard_size, options)};
      within.add(cost_of(mean.kind, mean.group, mean.bytes_sent(), network));
    }
  }
  const models::Model& model = *job.workload.model;
  const std::int64_t report = engine::WorkerResults::message_bytes(model.routing ? model.step_stat_count : 0);
  between.add(cost_of(Collective::kAllToAll, workers, report * (options.workers - 1), network), steps);
  between.seconds = std::max(waiting, between.seconds - steps * step_seconds);
  between.add(within);
  return between;
}

}  // namespace

StepCost simulate_step(const PlannedJob& job, Exchange exchange, const ComputeTimes& times,
                       const Network& network) {
  StepCost step = Timeline(job, times, network).update(exchange);
  const auto add = [&](std::int64_t repeats, bool first, bool last) {
    if (repeats <= 0) return;
    step.add(
        Timeline(job, times, network).micro_batch({first, last, compress::sends_whole_gradients(exchange)}),
        static_cast<double>(repeats));
  };
  const std::int64_t count = job.config.batch.accumulation;
  add(1, /*first=*/true, /*last=*/count == 1);
  add(count - 2, /*first=*/false, /*last=*/false);
  add(count > 1 ? 1 : 0, /*first=*/false, /*last=*/true);
  if (const std::optional<config::Diloco>& diloco = job.config.diloco)
    step.add(outer_round(job, *diloco, step.seconds, times, network),
             1 / static_cast<double>(diloco->inner_steps));
  return step;
}

Exchange typical_exchange(const config::Config& config) {
  const std::int64_t steps = config.train.steps;
  const bool compresses =
      config.compression &&
      (steps == 0 || compress::ExchangeSchedule(config).exchange(steps) != Exchange::kWarmUp);
  return compresses ? Exchange::kGradientSigns : Exchange::kWarmUp;
}

}  // namespace dstrain::plan
