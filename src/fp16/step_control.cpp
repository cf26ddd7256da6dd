#include "fp16/step_control.h"

#include <cstring>

namespace dstrain::fp16 {

using kernels::StepState;
using kernels::StepTotals;

constexpr std::int64_t kTotals = sizeof(StepTotals) / sizeof(double);

StepControl::StepControl(const config::Config& config, std::int64_t step_stat_count, comm::Device& device)
    : rules_{config.precision.loss_scale, config.schedule, config.optimizer, config.gradient_clipping},
      device_(&device),
      communicates_(device.groups().worker().size() > 1 || config.debug.force_collectives) {
  const at::TensorOptions floats = at::dtype(at::kFloat).device(device.torch_device());
  state_ = at::empty({sizeof(StepState)}, floats.dtype(at::kByte));
  totals_ = at::zeros({kTotals + step_stat_count}, floats.dtype(at::kDouble));
  step_stats_ = at::zeros({step_stat_count}, floats);
  loss_grad_ = at::zeros({1}, floats);
  set_state({});
}

void StepControl::set_state(const StepState& state) {
  const at::Tensor host = at::empty({sizeof state}, at::kByte);
  std::memcpy(host.data_ptr(), &state, sizeof state);
  state_.copy_(host);
}

at::Tensor StepControl::control_flags() const {
  return totals_.narrow(0, offsetof(StepTotals, control_flags) / sizeof(double),
                        std::tuple_size_v<ControlFlags>);
}

void StepControl::set_control_flags(const ControlFlags& values) {
  const at::Tensor host =
      at::empty({std::ssize(values)}, at::dtype(at::kDouble).pinned_memory(totals_.is_cuda()));
  *data_of<ControlFlags>(host) = values;
  control_flags().copy_(host, /*non_blocking=*/true);
}

at::Tensor StepControl::record_loss(const at::Tensor& losses, const float* weight, bool first_of_step) {
  kernels::launch(stream_of(losses), kernels::RecordLoss{.losses = data_of<float>(losses),
                                                         .count = static_cast<int>(losses.numel()),
                                                         .weight = weight,
                                                         .first_of_step = first_of_step,
                                                         .state = state(),
                                                         .totals = data_of<StepTotals>(totals_),
                                                         .loss_grad = data_of<float>(loss_grad_)});
  return loss_grad_.expand_as(losses);
}

void StepControl::plan_update(const at::Tensor& gradient_squares) {
  auto* totals = data_of<StepTotals>(totals_);
  kernels::launch(stream_of(totals_),
                  kernels::TotalSquares{data_of<double>(gradient_squares),
                                        static_cast<int>(gradient_squares.numel()), totals});
  if (communicates_) {
    totals_.slice(0, kTotals).copy_(step_stats_);
    device_->submit([group = &device_->groups().worker(), flat = totals_] { group->all_reduce(flat); });
    device_->join();
    step_stats_.copy_(totals_.slice(0, kTotals));
  }
  kernels::launch(stream_of(totals_), kernels::PlanUpdate{rules_, totals, data_of<StepState>(state_)});
}

StepResult StepControl::fetch_result() const {
  const auto to_host = [](const at::Tensor& tensor) {
    const at::Tensor host =
        at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(tensor.is_cuda()));
    return host.copy_(tensor, /*non_blocking=*/true);
  };
  return {to_host(state_), step_stats_.numel() == 0 ? at::empty({0}) : to_host(step_stats_),
          to_host(control_flags())};
}

}  // namespace dstrain::fp16
