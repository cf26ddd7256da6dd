#pragma once

#include <memory>
#include <optional>

#include "engine/engine.h"

namespace dstrain::engine {

/// A job on its device, with its weights loaded: what both training and evaluation start from. All calls are
/// collective.
class LoadedJob {
 public:
  /// `device` must outlive it. The weights are the job's, unless the run has `resumed` a checkpoint.
  LoadedJob(const comm::World& world, Job& job, comm::Device& device,
            const checkpoint::Reader* resumed = nullptr);

  [[nodiscard]] Engine& engine() { return *engine_; }
  [[nodiscard]] const Batcher& batcher() const { return batcher_; }

  /// Scores the evaluation data. Only the leader gets the result, and writes predictions if it gives a
  /// `folder`. All ranks call `before_pass` equally often, and it may communicate.
  std::optional<tasks::Evaluation> evaluate(const std::optional<fs::path>& folder,
                                            const std::function<void()>& before_pass = {});

  /// Whether the weights give finite outputs on all ranks, for the first micro-batch of training step `step`.
  bool outputs_are_finite(std::int64_t step);

 private:
  const comm::World* world_;
  const tasks::Task* task_;
  Batcher batcher_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace dstrain::engine
