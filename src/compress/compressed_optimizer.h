#pragma once

#include <memory>
#include <string>
#include <vector>

#include "zero/updater.h"

namespace dstrain::compress {

/// Something that an optimizer keeps besides masters and moments. Zero is a state that it can go on from.
struct ExtraState {
  std::string name;
  at::Tensor values;  ///< fp32, on the device or the host.
  /// Whether it is this rank's own, and means nothing on another layout. If not, all ranks that have the name
  /// have the same values.
  bool per_rank = false;
};

/// 1-bit Adam, 0/1 Adam and 1-bit LAMB, at stage 0. What a step sends depends on how many were applied before
/// it, so the host reads each step's decision and then issues the update. A skipped step issues nothing.
///
/// Masters and moments are always the same on all replicas. A unit that has no replica to talk to stays with
/// the plain optimizer.
class CompressedOptimizer {
 public:
  /// `units` must be prepared for training.
  CompressedOptimizer(const config::Config& config, zero::Units& units, zero::Updater& plain,
                      comm::Device& device);
  CompressedOptimizer(const CompressedOptimizer&) = delete;
  CompressedOptimizer& operator=(const CompressedOptimizer&) = delete;
  ~CompressedOptimizer();

  /// Lets the transport set itself up now, and not after the whole warm-up. Collective.
  void connect();

  /// Whether the warm-up was over at the last update.
  [[nodiscard]] bool has_frozen_variance() const;
  /// Whether the next update needs the whole gradients summed.
  [[nodiscard]] bool needs_whole_gradients() const;
  /// If it does not: this rank's share of an estimate of the squared norm that their sum would have had, as
  /// one double. It is not finite if any rank's gradient is not. Collective, and may be captured.
  [[nodiscard]] at::Tensor estimate_squares(const kernels::StepState* state) const;
  /// Applies a step that was not skipped. `state` is the device's copy of `decided`. Collective.
  void update(const kernels::StepState& decided, const kernels::StepState* state);

  /// Under 0/1 Adam each rank's working weights run ahead between exchanges. These switch between the
  /// weights of the last exchange, for evaluation and saving, and the rank's own, for training.
  void use_agreed_weights();
  void use_own_weights();

  /// Goes on from a saved step, or starts from inherited moments.
  void continue_from(const kernels::StepState& state);

  [[nodiscard]] std::vector<ExtraState> extra_state() const;

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace dstrain::compress
