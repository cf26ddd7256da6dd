#include "job/opened_model.h"

#include "base/log.h"
#include "comm/device/own_device.h"
#include "comm/tensors.h"
#include "job/catalog.h"
#include "job/saved_options.h"
#include "ops/layers.h"

namespace dstrain::job {
namespace {

Job open_for_prediction(const comm::World& world, config::Request request) {
  request.overrides.insert(request.overrides.end(),
                           {"data.eval=false", "data.eval_fraction=null", "model.moe.ep_size=null"});
  Job job = Job::for_evaluation(world, config::Settings(request, catalog()), {});
  if (job.config().model.moe.num_experts == 0) return job;
  // A full expert drops the last tokens first, and those are the ones that a prediction is made from.
  request.overrides.emplace_back("model.moe.drop_tokens=false");
  const log::Quiet quiet;
  return Job::for_evaluation(world, config::Settings(request, catalog()), {});
}

}  // namespace

OpenedModel::OpenedModel(config::Request request, tasks::Query query, bool reads_file)
    : job_(open_for_prediction(alone_, std::move(request))), query_(std::move(query)) {
  const tasks::TaskKind& kind = task_of(job_.config().model);
  query_.usage = kind.usage;
  query_.batch_size = job_.config().train.eval_batch_size;
  if (job_.weights_config()) query_.saved = saved_options(*job_.weights_config());
  for (const auto& [name, value] : query_.flags) {
    const auto flag = std::ranges::find(kind.flags, name, &tasks::QueryFlag::name);
    if (flag == kind.flags.end())
      throw InputError(
          "{} is for another kind of model or another model.task: this model {}, and no other input", name,
          kind.usage);
    if (reads_file && !flag->is_setting) throw InputError("--input excludes {}. Give one of them", name);
  }
}

void OpenedModel::open_device(const comm::World& ranks) {
  const log::Quiet quiet;  // The CPU is a fair choice here, and needs no warning.
  device_ = comm::open_own_device(ranks, alone_, job_.config());
}

comm::Device& OpenedModel::device() {
  if (!device_) open_device(alone_);
  return *device_;
}

engine::Engine& OpenedModel::engine() {
  if (!loaded_) loaded_.emplace(alone_, job_, device());
  return loaded_->engine();
}

at::Tensor OpenedModel::run(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                            const at::Tensor& data, std::optional<std::int64_t> position,
                            params::KeyValueCache* key_values) {
  engine::Engine::Head head;
  if (position) {
    head = [&](const at::Tensor& x, const params::Pass& /*pass*/) {
      return job_.model().token_logits(x.narrow(0, *position, 1));
    };
  }
  return checked(engine().infer(shape, inputs, data, head, key_values));
}

at::Tensor OpenedModel::token_logits(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                                     std::span<const std::int32_t> rows) {
  const at::Tensor index =
      at::tensor(at::ArrayRef(rows.data(), rows.size()), at::kInt).to(device().torch_device());
  const auto head = [&](const at::Tensor& x, const params::Pass& /*pass*/) {
    return job_.model().token_logits(ops::gather_rows(x, data_of<std::int32_t>(index), index.numel()));
  };
  return checked(engine().infer(shape, inputs, {}, head));
}

at::Tensor OpenedModel::checked(const at::Tensor& output) const {
  if (output.isfinite().all().item<bool>()) return output.to(at::kFloat);
  throw DivergenceError("the model's output is not finite in {}. Its weights are too large for that type",
                        name_of(job_.config().precision.parameters));
}

}  // namespace dstrain::job
