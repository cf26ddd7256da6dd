#pragma once

#include "compress/compressed_unit.h"
#include "compress/exchange_schedule.h"
#include "compress/sign_all_reduce.h"
#include "zero/update_strategy.h"

namespace dstrain::compress {

/// 1-bit Adam: plain Adam for a warm-up, after which the variance is fixed and the replicas of each shard
/// exchange only signs. 0/1 Adam and 1-bit LAMB derive from it.
///
/// What a step sends depends on how many were applied before it, so the host reads each step's decision and
/// then issues the update. Masters and moments are always the same on all replicas. A unit that has no other
/// replica stays with the plain optimizer.
class OneBitAdam : public zero::UpdateStrategy {
 public:
  explicit OneBitAdam(const zero::UpdateContext& context);

  [[nodiscard]] bool reduces_gradients() const override {
    return sends_whole_gradients(exchange_of(step_.applied + 1));
  }
  [[nodiscard]] at::Tensor gradient_squares(const at::Tensor& reduced, zero::MicroStep at) const override;
  void update_from_host(const WaitForDecision& wait) override;
  void warm_up(const std::function<void(zero::MicroStep)>& dry_run) override;
  void continue_from(const kernels::StepState& state) override;
  [[nodiscard]] std::vector<zero::ExtraState> extra_state() const override;
  [[nodiscard]] bool has_frozen_variance() const override {
    return exchange_of(step_.applied) != Exchange::kWarmUp;
  }

 protected:
  virtual void update_uncompressed(std::span<zero::Unit* const> units) {
    plain_.update(units, context_.state);
  }
  /// Updates `compressed_` in a step after the warm-up.
  virtual void update_compressed(Exchange exchange);
  /// Adds the ranks' mean signs to a unit's momentum, and moves its weights.
  virtual void apply_signs(const CompressedUnit& unit, const kernels::SignMessages& mean);

  /// Averages each unit's `input` over its replicas at one bit an element, and hands the mean to `read`.
  void average(const std::function<SignAllReduce::Input(const CompressedUnit&)>& input,
               const std::function<void(const CompressedUnit&, const kernels::SignMessages&)>& read);
  /// Makes the preconditioners from the variance as of `update`, unless that is done.
  void prepare_preconditioners(std::int64_t update);
  [[nodiscard]] double variance_correction(std::int64_t update) const;
  [[nodiscard]] kernels::StepSize step_size() const;

  zero::UpdateContext context_;
  ExchangeSchedule schedule_;
  zero::ShardedOptimizer plain_;
  std::vector<CompressedUnit> compressed_;
  kernels::StepState step_;  ///< Of the update being issued, or else the last one.

 private:
  /// The units that are replicated over one group of ranks.
  struct ReplicaGroup {
    std::string name;
    std::vector<const CompressedUnit*> units;
    SignAllReduce reduce;
  };

  void add_group(const zero::Unit& first);
  [[nodiscard]] Exchange exchange_of(std::int64_t update, bool ends_run = false) const {
    return compressed_.empty() ? Exchange::kWarmUp : schedule_.exchange(update, ends_run);
  }

  std::vector<zero::Unit*> uncompressed_;
  std::vector<ReplicaGroup> groups_;
  std::int64_t preconditioners_of_ = 0;  ///< The update whose variance they were made from.
};

}  // namespace dstrain::compress
