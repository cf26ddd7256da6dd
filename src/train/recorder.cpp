#include "train/recorder.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/log.h"
#include "job/identity.h"
#include "monitor/process.h"

namespace dstrain::train {
namespace {

/// Each block's name and parameter count. A tied set's parameters go to the first block that uses them.
std::vector<monitor::BlockWork> list_blocks(const job::Job& job) {
  std::vector<monitor::BlockWork> blocks;
  std::set<const params::ParamSet*> counted;
  for (const params::Block& block : job.model().blocks) {
    monitor::BlockWork& work = blocks.emplace_back(monitor::BlockWork{block.name});
    for (const params::ParamSet* set : block.params) {
      if (!counted.insert(set).second) continue;
      for (const params::Param& param : set->params) {
        for (const params::TensorSpec& tensor : param.tensors) work.parameters += tensor.count();
      }
    }
  }
  return blocks;
}

}  // namespace

Recorder::Recorder(const comm::World& world, const job::Job& job, const tasks::Batcher& batcher,
                   comm::Device& device, monitor::RunFolder* folder, const monitor::StepRecord& last)
    : world_(world),
      job_(job),
      batcher_(batcher),
      device_(device),
      folder_(folder),
      progress_(job.config().train.steps, job.config().steps_per_print,
                job.config().precision.parameters == DType::kFloat16),
      blocks_(list_blocks(job)) {
  progress_.resume(last);
  world.on_leader([&] {
    if (job.config().monitors.flops.enabled) profiler_.emplace(job.config(), device.name());
    open_monitors();
  });
}

void Recorder::open_monitors() {
  if (folder_ != nullptr && !folder_->is_replacing() && !monitors_)
    monitors_.emplace(job_.config(), folder_->metrics_file());
}

void Recorder::record_step(engine::IssuedStep& issued, monitor::StepRecord& step) {
  const kernels::StepState state = issued.result.state();
  step.loss = state.loss;
  step.grad_norm = state.grad_norm;
  step.lr = state.lr;
  step.loss_scale = state.loss_scale;
  step.skipped = state.skipped;
  step.step_ms = issued.done->ms_since(*step_start_);
  step.comm_bytes = issued.comm_bytes;
  step.breakdown = issued.phases.breakdown();
  if (job_.model().routing) step.routing = job_.model().routing(issued.result.step_stats());
  step_start_ = std::move(issued.done);
  if (!first_step_s_) first_step_s_ = monitor::seconds_since_launch();
  if (folder_ == nullptr) return;
  folder_->append_metrics(monitor::to_json(step));
  if (monitors_) monitors_->record(step);
  if (profiler_) profile_flops(step);
  if (step.skipped) report_skip(step);
  for (const std::int64_t worker : step.skipping_workers)
    log::info("step {} skipped by worker {} alone: its loss or its gradient is not finite", step.step,
              worker);
  progress_.record(step);
}

void Recorder::profile_flops(const monitor::StepRecord& step) {
  const tasks::StepPlan plan = batcher_.training_step(step.step);
  nn::Extent extent{static_cast<double>(plan.tokens), static_cast<double>(plan.labels)};
  for (const std::int64_t sample : plan.samples) {
    const double length = job_.task().token_count(tasks::Split::kTrain, sample);
    extent.pairs_of_tokens += length * length;
  }
  const std::vector<nn::Flops> flops = job_.model().flops(extent);
  for (std::size_t index = 0; index < blocks_.size(); ++index) {
    blocks_[index].forward_flops = flops[index].forward;
    blocks_[index].backward_flops = flops[index].backward;
  }
  profiler_->record(step, blocks_);
}

void Recorder::report_skip(const monitor::StepRecord& step) const {
  if (!std::isfinite(step.loss)) {
    log::warn("step {} skipped: the loss is not finite", step.step);
  } else if (job_.config().precision.loss_scale.dynamic) {  // Routine: it is how the scale is found.
    log::info("step {} skipped: the gradient overflowed at loss scale {:.10g}", step.step, step.loss_scale);
  } else {
    log::warn("step {} skipped: the gradient is not finite", step.step);
  }
}

void Recorder::record_evaluation(std::int64_t step, const tasks::Evaluation& evaluation) {
  folder_->append_metrics(monitor::to_json(step, evaluation));
  if (monitors_) monitors_->record(step, evaluation);
  log::info("evaluation at step {}: {}", step, monitor::describe(evaluation));
}

void Recorder::write_summary(monitor::Summary summary, const kernels::StepState& state) {
  summary.steps = state.attempted;
  summary.skipped_steps = state.attempted - state.applied;
  summary.device = device_.torch_device().is_cuda() ? "cuda" : "cpu";
  summary.device_name = device_.name();
  summary.ranks = world_.size();
  summary.parameters = job_.parameter_count();
  summary.frozen_parameters = job_.model().parameter_count(/*only_frozen=*/true);
  summary.data_fingerprint = job_.task().fingerprint(tasks::Split::kTrain);
  summary.first_step_s = first_step_s_.value_or(NAN);
  summary.save_stall_s = save_stall_s_;
  summary.peak_device_bytes = world_.max(device_.peak_bytes());
  summary.peak_host_bytes = world_.max(monitor::peak_resident_bytes());
  world_.on_leader([&] {
    if (!first_step_s_ && summary.status == monitor::Summary::Status::kComplete)
      progress_.load_speeds(folder_->metrics_file());
    summary.samples_per_s = progress_.samples_per_s();
    summary.tokens_per_s = progress_.tokens_per_s();
    if (monitors_) monitors_->close();
    folder_->write_summary(summary, summary.eval ? job::fingerprint_of_evaluation(job_) : "none");
  });
}

}  // namespace dstrain::train
