#include "engine/engine.h"

#include <algorithm>
#include <bit>

#include "base/hash.h"
#include "comm/tensors.h"
#include "engine/choose_update.h"
#include "engine/row_counts.h"
#include "ops/differentiable.h"
#include "ops/variants.h"

namespace dstrain::engine {
namespace {

using params::Block;
using params::Pass;
using zero::MicroStep;

/// The input buffer's header: 1 / labels and 1 / tokens of the step, as the bits of floats, and padding that
/// keeps the inputs aligned.
constexpr std::int64_t kHeaderSize = 4;

std::int32_t reciprocal_bits(std::int64_t count) {
  return std::bit_cast<std::int32_t>(count > 0 ? 1.0F / static_cast<float>(count) : 0.0F);
}

MicroStep position_of(std::size_t index, std::size_t count) {
  return {.first = index == 0, .last = index + 1 == count};
}

/// First, middle and last, as far as they differ.
std::vector<MicroStep> kinds_of_micro_step(const config::Config& config) {
  std::vector<MicroStep> kinds(std::min<std::size_t>(config.batch.accumulation, 3));
  for (std::size_t index = 0; index < kinds.size(); ++index) kinds[index] = position_of(index, kinds.size());
  return kinds;
}

void inspect_gradients(const Block& block, const at::Tensor& input_grad, const Inspector& inspector) {
  for (const params::ParamSet* set : block.params) {
    for (const params::Param& param : set->params) {
      if (param.grad.defined() && param.has_grad)
        inspector(block, "the gradient of " + param.tensors.front().name, param.grad);
    }
  }
  if (input_grad.defined()) inspector(block, "the gradient of its input", input_grad);
}

}  // namespace

Engine::Engine(const config::Config& config, models::Model& model, const tasks::Task& task,
               const tasks::Batcher& batcher, comm::Device& device)
    : config_(&config),
      task_(&task),
      model_(&model),
      batcher_(&batcher),
      device_(&device),
      captures_(device.runs_ahead() && can_capture(config, model)),
      units_(model.param_sets, model.blocks, config, device),
      control_(config, model.step_stat_count, device),
      phases_(device, /*timed=*/false),
      input_buffer_(at::zeros({kHeaderSize + batcher.input_capacity()},
                              at::dtype(at::kInt).device(device.torch_device()))),
      spare_step_stats_(at::zeros({model.step_stat_count}, input_buffer_.options().dtype(at::kFloat))),
      tuner_(config.debug.variant, config.train.deterministic),
      graphs_(device, [this](const Pass& pass, MicroStep at) { train_micro_batch(pass, at); }) {
  for (const tasks::Split split : {tasks::Split::kTrain, tasks::Split::kEval}) {
    const at::Tensor data = task.sample_count(split) > 0 ? task.resident_data(split) : at::Tensor();
    resident_data_[split] = data.defined() ? data.to(device.torch_device()) : data;
  }
}

void Engine::prepare_training(FaultInjector& faults) {
  faults_ = &faults;
  units_.prepare_training(optim::Optimizer(config_->optimizer).moment_count(), control_.state());
  if (config_->diloco) link_ = std::make_unique<comm::WorkerLink>(*device_, *config_);
  update_ = choose_update({*config_, units_, control_.state(), *device_, link_.get()});
}

void Engine::set_state(const kernels::StepState& state) {
  control_.set_state(state);
  update_->continue_from(state);
}

IssuedStep Engine::step(const tasks::StepPlan& plan, const fp16::ControlFlags& control_flags) {
  if (std::exchange(inference_rows_, 0) > 0) capture_largest_shape();
  faults_->before_step(plan.step);
  monitor::nvtx::push("step");
  phases_ = PhaseTimer(*device_, config_->monitors.wall_clock_breakdown);
  const std::int64_t sent_before = bytes_sent();

  control_.set_control_flags(control_flags);
  update_->use_local_weights();
  for (std::size_t index = 0; index < plan.micro_batches.size(); ++index) {
    const Pass pass = begin_micro_batch(plan, index);
    MicroStep at = position_of(index, plan.micro_batches.size());
    at.reduces_gradients = !at.last || update_->reduces_gradients();
    captures_ && !faults_->forbids_replay() ? graphs_.replay(pass, at) : train_micro_batch(pass, at);
  }
  const fp16::StepResult result = control_.fetch_result();
  std::optional<WorkerResults> of_workers;
  if (link_ && link_->workers() > 1)
    of_workers.emplace(*link_, result, plan.worker_labels, /*with_stats=*/model_->routing != nullptr);
  update_->update_from_host([&] {
    device_->mark()->wait();
    phases_.begin(kUpdate);
    return result.state();
  });

  phases_.end();
  monitor::nvtx::pop();
  faults_->after_step(plan.step, units_);
  return {result, device_->mark(), bytes_sent() - sent_before,
          std::exchange(phases_, PhaseTimer(*device_, /*timed=*/false)), std::move(of_workers)};
}

std::int64_t Engine::bytes_sent() const {
  return graphs_.bytes_sent() + (link_ ? link_->bytes_submitted() : 0);
}

// This is what a graph holds. The last micro-batch also checks for overflow, clips and updates.
void Engine::train_micro_batch(const Pass& pass, MicroStep at, const Inspector& inspector) {
  phases_.begin(kForward);
  if (at.first) control_.clear_step_stats();
  {
    const tuning::Tuner::Activation tuned(tuner_);
    std::vector<BlockActivations> saved = forward(pass, /*after_update=*/at.first, inspector);
    const at::Tensor losses = saved.back().out.detach();
    const at::Tensor loss_grad = control_.record_loss(losses, data_of<float>(input_buffer_), at.first);
    phases_.begin(kBackward);
    backward(pass, std::move(saved), loss_grad, at, inspector);
    if (model_->defers_losses)
      control_.record_loss(losses, data_of<float>(input_buffer_), /*first_of_step=*/false);
  }
  phases_.begin(kReduce);
  device_->join();
  if (at.last) {
    control_.plan_update(update_->gradient_squares(units_.gradient_squares(), at));
    phases_.begin(kUpdate);
    update_->update_on_device();
    if (model_->end_step) model_->end_step(pass);
  }
  phases_.end();
}

std::vector<Engine::BlockActivations> Engine::forward(const Pass& pass, bool after_update,
                                                      const Inspector& inspector, const Head& head) {
  std::vector<BlockActivations> saved(model_->blocks.size());
  at::Tensor x = at::empty({0}, input_buffer_.options().dtype(at::kFloat));
  for (std::size_t index = 0; index < saved.size(); ++index) {
    const Block& block = model_->blocks[index];
    const bool is_last = index + 1 == saved.size();
    const bool trains = pass.training && index >= units_.first_training_block();
    // The last block's backward pass comes next, so there is nothing to save by running it twice.
    const bool recomputes = trains && config_->recomputes && !is_last;
    Pass own = pass;
    if (recomputes) own.recompute_cache = std::make_shared<params::RecomputeCache>();
    units_.begin_forward(index, after_update);
    const at::Tensor in = x.detach().requires_grad_(trains && !recomputes);
    x = is_last && head ? head(in, own) : block.forward(in, own);
    if (trains) saved[index] = {in, recomputes ? at::Tensor() : x, own.recompute_cache};
    if (inspector) inspector(block, "its output", x.detach());
  }
  saved.back().out = x;
  return saved;
}

void Engine::backward(const Pass& pass, std::vector<BlockActivations> saved, at::Tensor grad, MicroStep at,
                      const Inspector& inspector) {
  for (; saved.size() > units_.first_training_block(); saved.pop_back()) {
    const std::size_t index = saved.size() - 1;
    units_.begin_backward(index, at);
    if (!saved.back().out.defined()) recompute(index, pass, saved.back());
    ops::backpropagate(saved.back().out, grad);
    grad = saved.back().in.grad();
    faults_->after_backward(model_->blocks, index, at);
    if (inspector) inspect_gradients(model_->blocks[index], grad, inspector);
    units_.end_backward(index, at);
  }
}

void Engine::recompute(std::size_t block, Pass pass, BlockActivations& saved) const {
  pass.step_stats = data_of<float>(spare_step_stats_);
  pass.recompute_cache = saved.recompute_cache;
  pass.recompute_cache->is_recomputing = true;
  saved.in = saved.in.detach().requires_grad_();
  saved.out = model_->blocks[block].forward(saved.in, pass);
}

// Libraries set themselves up, and NCCL connects, on first use, which must not happen inside a capture.
void Engine::warm_up() {
  if (!captures_) return;
  control_.set_state({.halt = kernels::Halt::kDryRun});
  largest_shape_ = batcher_->largest_training_shape();
  const Pass pass = upload({.shape = largest_shape_});
  tuner_.watch(*device_, ops::card_of(device_->torch_device()), [&] {
    for (const MicroStep at : kinds_of_micro_step(*config_)) train_micro_batch(pass, at);
    update_->warm_up([&](MicroStep at) { train_micro_batch(pass, at); });
  });
  release_activations();
  monitor::nvtx::push("tuning");
  tuner_.tune(*device_, common_row_counts(*batcher_, *config_, largest_shape_));
  monitor::nvtx::pop();
  capture_largest_shape();
}

// The largest shape is captured first, so that the smaller ones reuse the memory that it leaves in the pool.
// What inference has cached is freed with or without graphs.
void Engine::capture_largest_shape() {
  release_activations();
  if (!captures_) return;
  const Pass pass = upload({.shape = largest_shape_});
  for (const MicroStep at : kinds_of_micro_step(*config_)) graphs_.capture(pass, at);
}

// Graphs keep their memory to themselves, and what is cached for one shape does not serve a larger one.
// Either would add to the peak of the passes that come next.
void Engine::release_activations() {
  device_->mark()->wait();
  graphs_.clear();
  device_->release_cached_memory();
}

Pass Engine::begin_micro_batch(const tasks::StepPlan& plan, std::size_t index) {
  const tasks::MicroBatch& batch = plan.micro_batches[index];
  // Seeds the libraries' dropout by the first sample, which no other micro-batch of the step has.
  const std::int64_t identity[] = {plan.step, batch.samples.empty() ? -1 : batch.samples.front().place};
  device_->seed_library_kernels(hash_bytes(std::as_bytes(std::span(identity)), config_->train.seed));
  return upload(batch, plan);
}

// LibTorch keeps the pinned staging memory from being reused until the copy is done.
Pass Engine::upload(const tasks::MicroBatch& batch, const tasks::StepPlan& plan) {
  const std::int64_t count = kHeaderSize + task_->input_size(batch.shape);
  const at::Tensor staging = at::empty({count}, at::dtype(at::kInt).pinned_memory(input_buffer_.is_cuda()));
  const std::span values(data_of<std::int32_t>(staging), count);
  values[0] = reciprocal_bits(plan.worker_labels);
  values[1] = reciprocal_bits(plan.worker_tokens);
  task_->write_inputs(batch, values.subspan(kHeaderSize));
  input_buffer_.narrow(0, 0, count).copy_(staging, /*non_blocking=*/true);
  return make_pass(batch.shape, input_buffer_.slice(0, kHeaderSize), resident_data_.at(batch.split));
}

Pass Engine::make_pass(const params::BatchShape& shape, const at::Tensor& inputs, const at::Tensor& data) {
  return {.shape = shape,
          .inputs = inputs,
          .data = data,
          .training = true,
          .seed = config_->train.seed,
          .state = control_.state(),
          .token_weight = data_of<float>(input_buffer_) + 1,
          .step_stats = control_.step_stats(),
          .device = device_,
          .after_all_to_alls = [this] { units_.run_held_back(); }};
}

void Engine::inspect(const tasks::StepPlan& plan, kernels::StepState state, const Inspector& inspector) {
  state.attempted = plan.step - 1;
  state.next_loss_scale = state.loss_scale;
  state.halt = kernels::Halt::kDryRun;
  device_->mark()->wait();
  control_.set_state(state);
  update_->use_local_weights();
  release_activations();
  for (std::size_t index = 0; index < plan.micro_batches.size(); ++index) {
    train_micro_batch(begin_micro_batch(plan, index), position_of(index, plan.micro_batches.size()),
                      inspector);
  }
}

void Engine::gather_weights() {
  if (update_) update_->use_synchronized_weights();
  units_.start_gathers();
  device_->join();
}

at::Tensor Engine::infer(const tasks::MicroBatch& batch, const Inspector& inspector) {
  if (batch.shape.rows > inference_rows_) release_activations();
  inference_rows_ = std::max(inference_rows_, batch.shape.rows);
  return run_inference(upload(batch), inspector, {});
}

at::Tensor Engine::infer(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                         const at::Tensor& data, const Head& head, params::KeyValueCache* key_values) {
  const at::Device place = device_->torch_device();
  const at::Tensor on_device = at::tensor(at::ArrayRef(inputs.data(), inputs.size()), at::kInt).to(place);
  Pass pass = make_pass(shape, on_device, data.defined() ? data.to(place) : data);
  pass.key_values = key_values;
  return run_inference(pass, {}, head);
}

at::Tensor Engine::run_inference(Pass pass, const Inspector& inspector, const Head& head) {
  pass.training = false;
  const at::Tensor output = forward(pass, /*after_update=*/false, inspector, head).back().out;
  device_->join();
  device_->mark()->wait();
  return output.cpu();
}

}  // namespace dstrain::engine
