#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "engine/fault_injector.h"
#include "engine/graph_cache.h"
#include "engine/phase_timer.h"
#include "engine/worker_results.h"
#include "fp16/step_control.h"
#include "tasks/batching.h"
#include "tuning/tuner.h"
#include "zero/update_strategy.h"

namespace dstrain::engine {

/// A step that has been issued, and that the device may still be working on.
struct IssuedStep {
  fp16::StepResult result;  ///< To be read after `wait`.
  std::unique_ptr<comm::Marker> done;
  std::int64_t comm_bytes = 0;
  PhaseTimer phases;
  std::optional<WorkerResults> of_workers;  ///< If DiLoCo has several.

  /// Blocks until `result` is the whole run's. Returns each worker's state, if there are several.
  std::vector<kernels::StepState> wait() {
    done->wait();
    return of_workers ? of_workers->combine_into(result) : std::vector<kernels::StepState>();
  }
};

/// Is called with each tensor that passes between blocks, and each parameter's gradient, as soon as it is
/// issued.
using Inspector =
    std::function<void(const params::Block& block, std::string_view what, const at::Tensor& tensor)>;

/// Runs a model on one rank: training steps, and forward passes for inference. Unless noted, calls are
/// collective.
class Engine {
 public:
  /// Runs in place of the model's last block.
  using Head = std::function<at::Tensor(const at::Tensor& x, const params::Pass& pass)>;

  /// Allocates the weights, which the caller then fills through `units`.
  Engine(const config::Config& config, models::Model& model, const tasks::Task& task,
         const tasks::Batcher& batcher, comm::Device& device);

  [[nodiscard]] zero::Units& units() { return units_; }
  /// Exists after `prepare_training`.
  [[nodiscard]] const zero::UpdateStrategy& update_strategy() const { return *update_; }

  /// Allocates gradients and optimizer state. Not collective.
  void prepare_training(FaultInjector& faults);
  /// If CUDA graphs are on, runs a dummy step that changes nothing, times its variants, and captures the
  /// largest shape.
  void warm_up();
  /// Sets the counters and the loss scale that this rank's worker starts from. Call it after `warm_up`,
  /// before the first step.
  void set_state(const kernels::StepState& state);

  /// Forward, backward, reduction and update for one global batch. On a GPU it returns without waiting for
  /// them, unless the update strategy waits. The result has the sums of all ranks' `control_flags`, such as a
  /// wish to stop.
  IssuedStep step(const tasks::StepPlan& plan, const fp16::ControlFlags& control_flags);
  /// Runs a step that ended in `state` once more, with the same dropout masks and no update, under
  /// `inspector`.
  void inspect(const tasks::StepPlan& plan, kernels::StepState state, const Inspector& inspector);

  /// Gathers the weights as all ranks agree on them, after an update or a restore. Call it before `infer`.
  void gather_weights();
  /// The model's output without dropout or a loss, on the host. It frees the graphs' memory for itself, and
  /// the next step captures them again.
  at::Tensor infer(const tasks::MicroBatch& batch, const Inspector& inspector = {});
  /// The same for inputs that are not from the task's data, outside training. `data` becomes `Pass::data`,
  /// and may be undefined.
  at::Tensor infer(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                   const at::Tensor& data, const Head& head = {},
                   params::KeyValueCache* key_values = nullptr);

 private:
  /// What backward needs of a block. Its autograd graph is cut from its neighbours', so that the engine can
  /// gather and reduce between them.
  struct BlockActivations {
    at::Tensor in;
    at::Tensor out;  ///< Undefined if the block is to be recomputed.
    std::shared_ptr<params::RecomputeCache> recompute_cache;
  };

  void train_micro_batch(const params::Pass& pass, zero::MicroStep at, const Inspector& inspector = {});
  std::vector<BlockActivations> forward(const params::Pass& pass, bool after_update,
                                        const Inspector& inspector, const Head& head = {});
  void backward(const params::Pass& pass, std::vector<BlockActivations> saved, at::Tensor grad,
                zero::MicroStep at, const Inspector& inspector);
  void recompute(std::size_t block, params::Pass pass, BlockActivations& saved) const;
  at::Tensor run_inference(params::Pass pass, const Inspector& inspector, const Head& head);

  params::Pass begin_micro_batch(const tasks::StepPlan& plan, std::size_t index);
  params::Pass upload(const tasks::MicroBatch& batch, const tasks::StepPlan& plan = {});
  [[nodiscard]] params::Pass make_pass(const params::BatchShape& shape, const at::Tensor& inputs,
                                       const at::Tensor& data);
  [[nodiscard]] std::int64_t bytes_sent() const;
  void capture_largest_shape();
  void release_activations();

  const config::Config* config_;
  const tasks::Task* task_;
  const models::Model* model_;
  const tasks::Batcher* batcher_;
  comm::Device* device_;
  FaultInjector* faults_ = nullptr;
  bool captures_;
  zero::Units units_;
  fp16::StepControl control_;
  std::unique_ptr<comm::WorkerLink> link_;  ///< Only under DiLoCo.
  std::unique_ptr<zero::UpdateStrategy> update_;
  PhaseTimer phases_;        ///< Of the step being issued.
  at::Tensor input_buffer_;  ///< int32, at a fixed address for the graphs: a header, then the task's inputs.
  at::Tensor spare_step_stats_;  ///< Takes those of a recomputation, which must not count twice.
  std::map<tasks::Split, at::Tensor> resident_data_;
  params::BatchShape largest_shape_;  ///< Of training.
  std::int64_t inference_rows_ = 0;   ///< The most that `infer` has had since the last step.
  tuning::Tuner tuner_;
  GraphCache graphs_;
};

}  // namespace dstrain::engine
