#pragma once

#include <atomic>

#include "zero/units.h"

namespace dstrain::engine {

/// The places where debug.signal can be sent, in the order in which a run reaches them.
enum class Point : std::uint8_t {
  kStart,       ///< The data is open, and the run's folder not yet.
  kLoaded,      ///< The weights are loaded, and the folder not yet changed.
  kStep,        ///< The rank has checked for signals, and the step is about to run.
  kEvaluation,  ///< Between two passes.
  kBest,        ///< A new best model is written, but not in its place.
  kChosen,      ///< It is in its place, and its evaluation is not yet in metrics.jsonl.
  kWrite,       ///< The rank has begun its part of a checkpoint.
  kFlush,       ///< The part is written.
  kFlushed,     ///< The part is on the disk.
  kManifest,    ///< All parts are on the disk. From here on, only the leader gets there.
  kRename,      ///< The manifest is on the disk.
  kRotate,      ///< The checkpoint has its final name.
  kRemove,      ///< Older checkpoints are renamed for removal.
  kModel,       ///< The final model is written, but not in its place.
  kSummary,
};

/// Causes the faults that the debug.* keys ask for, so that tests can check how a run copes: a signal, an
/// error, an overflow, a wrong gradient, a replica that drifts. With none of those keys it does nothing.
class FaultInjector {
 public:
  /// Throws InputError for an unknown debug.signal_point.
  FaultInjector(const config::Debug& debug, int rank);

  /// Sends this process debug.signal, once, if this is its point and step. Any thread may call it.
  void reach(Point point, std::int64_t step);

  /// Throws at debug.error_step.
  void before_step(std::int64_t step);
  /// Whether this step has a fault that its graph would lack. The same on all ranks.
  [[nodiscard]] bool forbids_replay() const { return overflows_; }
  /// Corrupts gradients for debug.wrong_gradient and debug.overflow_steps, before they are reduced.
  void after_backward(std::span<const params::Block> blocks, std::size_t block, zero::MicroStep at);
  /// Changes one master weight at debug.drift_step.
  void after_step(std::int64_t step, zero::Units& units) const;

 private:
  config::Debug debug_;
  bool is_fault_rank_;
  Point signal_point_ = Point::kStart;
  std::atomic<int> signal_;        ///< 0 once it is sent.
  bool overflows_ = false;         ///< The step under way is one of debug.overflow_steps,
  bool overflow_pending_ = false;  ///< and this rank has yet to put an infinity in its gradient.
};

}  // namespace dstrain::engine
