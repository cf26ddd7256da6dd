#pragma once

#include <deque>

#include "train/best_choice.h"
#include "train/divergence.h"
#include "train/recorder.h"
#include "train/stop_consensus.h"

namespace dstrain::train {

/// Takes a run from its first or its resumed step to its end: issues steps, reads their results, and saves
/// and evaluates between them. All ranks run it alike.
class TrainingLoop {
 public:
  /// Loads the weights. `takes_snapshots` says whether a save first copies the state to host memory.
  TrainingLoop(const comm::World& world, job::Job& job, comm::Device& device, Attempt& attempt,
               engine::FaultInjector& faults, bool takes_snapshots);

  /// Throws a comm::AgreedError if the run diverges or is interrupted.
  void run();

 private:
  using Status = monitor::Summary::Status;

  void start();
  void issue(std::int64_t step);
  void read_results(std::size_t steps_left_in_flight);
  void save();
  std::optional<tasks::Evaluation> evaluate(bool is_final);
  void keep_if_best(const std::optional<tasks::Evaluation>& score);
  void stop_if_asked();

  // The ways in which a run ends.
  void finish();        ///< After its last step, or when patience has run out.
  void stop_at_step();  ///< At train.stop_after_step.
  void interrupt();     ///< On a signal or at a time limit.
  void fail_on(const std::optional<Divergence>& divergence);

  bool save_to_stop(Status status);
  void write_weights(fs::path (monitor::RunFolder::*stage)());
  void write_model();
  void require_equal_replicas();
  void write_summary(monitor::Summary summary);
  void end_replacing();  ///< Notes that the run which this one overwrites is gone.
  [[nodiscard]] checkpoint::RunState state_to_save();
  [[nodiscard]] bool has_trained() const;
  [[nodiscard]] bool must_stop() const { return consensus_ && consensus_->must_stop(); }
  [[nodiscard]] bool must_save() const { return consensus_ && consensus_->must_save(); }

  const comm::World& world_;
  job::Job& job_;
  const config::Config& config_;
  comm::Device& device_;
  Attempt& attempt_;
  engine::FaultInjector& faults_;
  bool takes_snapshots_;
  bool is_replacing_ = attempt_.replaces;  ///< The folder still holds the run that this one overwrites.
  job::LoadedJob loaded_;
  TrainingState state_;
  DivergenceChecks checks_{world_, job_, loaded_, state_};
  std::optional<Saver> saver_;  ///< Both exist unless the run never saves.
  std::optional<StopConsensus> consensus_;
  std::optional<Recorder> recorder_;
  std::optional<BestChoice> choice_;  ///< Only the leader has it.
  bool is_out_of_patience_ = false;
  std::int64_t evaluated_step_ = -1;  ///< The last whose evaluation is in metrics.jsonl.
  std::deque<std::pair<engine::IssuedStep, monitor::StepRecord>> in_flight_;
};

}  // namespace dstrain::train
