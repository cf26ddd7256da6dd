#include "plan/comparison.h"

#include <algorithm>

#include "config/sections.h"
#include "plan/advice.h"

namespace dstrain::plan {
namespace {

using config::Config;
using Type = config::Optimizer::Type;

/// Of two layouts that are predicted to be this close, the earlier and simpler one is taken.
constexpr double kSameSpeed = 1.02;
/// DiLoCo's shared weights trail the workers' by a round, which only a long run makes up for.
constexpr std::int64_t kFewestRounds = 24;

/// `config` as plain data-parallel training, with all ranks in one group.
Config with_plain_algorithm(Config config) {
  if (config.compression)
    config.optimizer.type = config.optimizer.type == Type::kOneBitLamb ? Type::kLamb : Type::kAdam;
  config.compression.reset();
  config.diloco.reset();
  config.zero.group_size = 0;
  return config;
}

class Comparer {
 public:
  Comparer(const Planner& planner, const Config& config, const Speeds& speeds)
      : planner_(planner), config_(config), speeds_(speeds) {}

  /// A candidate for each stage over all ranks, and for each that shards inside a host.
  [[nodiscard]] std::vector<Candidate> exact() const {
    std::vector<Candidate> all = at_each_stage(plain_, 0);
    if (may_shard_by_host()) std::ranges::move(at_each_stage(by_host(plain_), 1), std::back_inserter(all));
    return all;
  }

  /// The fastest under the compressed optimizer that is nearest to the config's.
  [[nodiscard]] std::optional<Candidate> compressed() const {
    const std::optional<Type> type = compressed_form_of(config_.optimizer.type);
    if (hosts_ == 1 || !type) return std::nullopt;
    Config layout = with_compression(config_, *type);
    layout.diloco.reset();
    layout.zero.group_size = 0;
    std::vector<Candidate> all = at_each_stage(layout, 0);
    if (may_shard_by_host()) std::ranges::move(at_each_stage(by_host(layout), 1), std::back_inserter(all));
    return fastest_of(all).value_or(all.back());
  }

  [[nodiscard]] std::optional<Candidate> diloco() const {
    if (!has_equal_hosts() || per_host_ % config_.model.moe.ep_size != 0) return std::nullopt;
    Config layout = plain_;
    layout.diloco = config_.diloco.value_or(config::kUsualDiloco);
    layout.diloco->workers = hosts_;
    if (config::is_too_impatient(layout.train, *layout.diloco)) return std::nullopt;
    const std::vector<Candidate> all = at_each_stage(layout, 0);
    return fastest_of(all).value_or(all.back());
  }

  [[nodiscard]] Candidate candidate(const Config& layout) const {
    const std::int64_t steps = layout.train.steps;
    const bool has_few_rounds =
        layout.diloco && steps > 0 && steps < kFewestRounds * layout.diloco->inner_steps;
    return {.layout = layout,
            .step = predict_mean_step(planner_, config_, speeds_, layout),
            .fits = planner_.fits(layout),
            .is_too_short = has_few_rounds ||
                            (layout.compression && typical_exchange(layout) == compress::Exchange::kWarmUp)};
  }

  /// Of those that can be recommended. The config stays unless a change is worthwhile.
  [[nodiscard]] std::optional<Candidate> fastest_of(const std::vector<Candidate>& candidates) const {
    const auto cost = [&](const Candidate& each) {
      return each.step.seconds / (each.layout == config_ ? kWorthwhile : 1);
    };
    std::optional<Candidate> fastest;
    for (const Candidate& each : candidates) {
      if (each.fits && !each.is_too_short && (!fastest || kSameSpeed * cost(each) < cost(*fastest)))
        fastest = each;
    }
    return fastest;
  }

 private:
  [[nodiscard]] bool has_equal_hosts() const { return hosts_ > 1 && ranks_of(config_) % per_host_ == 0; }

  [[nodiscard]] bool may_shard_by_host() const {
    const std::int64_t experts = config_.model.moe.ep_size;
    return has_equal_hosts() && per_host_ > 1 && (per_host_ % experts == 0 || experts % per_host_ == 0);
  }

  [[nodiscard]] Config by_host(Config layout) const {
    layout.zero.group_size = per_host_;
    return layout;
  }

  /// For each stage from `lowest` on, the fastest form of `base` that fits, or else its most frugal one.
  /// Offload comes only where nothing else fits, since a prediction leaves out most of what it costs.
  [[nodiscard]] std::vector<Candidate> at_each_stage(const Config& base, int lowest) const {
    std::vector<Candidate> all;
    for (int stage = lowest; stage <= Planner::highest_stage(base); ++stage) {
      std::vector<Candidate> forms;
      Config frugal;
      for (const Config& layout : Planner::layouts(base)) {
        if (layout.zero.stage != stage) continue;
        if (offloads(layout) && (!needs_offload_ || !forms.empty())) break;
        frugal = layout;
        if (const std::optional<Config> fitting = planner_.with_fitting_batch(layout))
          forms.push_back(candidate(*fitting));
      }
      all.push_back(forms.empty() ? candidate(frugal) : fastest_of(forms).value_or(forms.front()));
    }
    return all;
  }

  static bool offloads(const Config& layout) { return layout.zero.optimizer.device != zero::Tier::kNone; }

  [[nodiscard]] bool needs_offload() const {
    const std::optional<Config> pick = planner_.pick(plain_);
    return offloads(config_) || (pick && offloads(*pick));
  }

  const Planner& planner_;
  const Config& config_;
  const Speeds& speeds_;
  Config plain_ = with_plain_algorithm(config_);
  std::int64_t per_host_ = speeds_.network.ranks_per_host;
  std::int64_t hosts_ = kernels::divide_up(ranks_of(config_), per_host_);
  bool needs_offload_ = needs_offload();
};

/// The end of a sentence that names `candidate`.
std::string how_to_get(const Candidate& candidate, const config::Settings& settings) {
  const std::string flags = flags_of(overrides_for(settings, candidate.layout));
  return flags.empty() ? ". The config has it already." : ":\n  " + flags;
}

}  // namespace

std::optional<Comparison> compare_layouts(const Planner& planner, const Config& config,
                                          const Speeds& speeds) {
  const Network& network = speeds.network;
  const bool knows_links =
      ranks_of(config) > network.ranks_per_host ? network.knows_link() : network.knows_inside();
  if (ranks_of(config) == 1 || !knows_links || !planner.knows_capacity()) return std::nullopt;

  const Comparer comparer(planner, config, speeds);
  std::vector<Candidate> exact = comparer.exact();
  std::vector<Candidate> others;
  for (const std::optional<Candidate>& other : {comparer.compressed(), comparer.diloco()}) {
    if (other) others.push_back(*other);
  }
  std::vector<Candidate>& own_kind = keeps_result(config) ? exact : others;
  if (std::ranges::count(own_kind, config, &Candidate::layout) == 0)
    own_kind.insert(own_kind.begin(), comparer.candidate(config));

  Comparison result{exact, comparer.fastest_of(exact), comparer.fastest_of(others)};
  std::ranges::copy(others, std::back_inserter(result.candidates));
  const bool gains_much =
      result.fastest_other &&
      (!result.fastest_exact ||
       result.fastest_exact->step.seconds >= kWorthAnotherAlgorithm * result.fastest_other->step.seconds);
  result.best = gains_much ? result.fastest_other : result.fastest_exact;
  return result;
}

std::string recommend(const Comparison& comparison, const config::Settings& settings) {
  const auto& [candidates, exact, other, best] = comparison;
  if (!best) return "No layout fits: use more ranks, more memory or a smaller model.";
  const double gain = exact && other ? exact->step.seconds / other->step.seconds : 0;
  if (keeps_result(best->layout)) {
    const std::string passed_over =
        gain < kWorthwhile ? "" : fmt::format("Another algorithm would be only {:.2f} times as fast. ", gain);
    return fmt::format("{}The best layout is {}, which gives the same result as one rank{}", passed_over,
                       full_name_of(best->layout), how_to_get(*best, settings));
  }
  const std::string safe =
      exact ? fmt::format("The fastest layout that gives the same result as one rank is {}{}\n",
                          full_name_of(exact->layout), how_to_get(*exact, settings))
            : "";
  return fmt::format("{}The best layout is {}{}. It is another algorithm, so check its loss on your data{}",
                     safe, full_name_of(best->layout),
                     exact ? fmt::format(", {:.1f} times as fast as that", gain) : "",
                     how_to_get(*best, settings));
}

}  // namespace dstrain::plan
