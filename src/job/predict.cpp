#include "job/predict.h"

#include "base/log.h"
#include "job/catalog.h"
#include "job/loaded_job.h"
#include "job/saved_options.h"

namespace dstrain::job {
namespace {

/// Opens the device and loads the weights on first use, so that a bad query is refused before that.
class LazyPredictor final : public tasks::Predictor {
 public:
  LazyPredictor(const comm::World& world, Job& job) : world_(world), job_(job) {}

  at::Tensor run(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                 const at::Tensor& data, std::optional<std::int64_t> position,
                 params::KeyValueCache* key_values) override {
    if (!loaded_) loaded_.emplace(world_, job_, device());
    std::function<at::Tensor(const at::Tensor&, const params::Pass&)> head;
    if (position) {
      head = [&](const at::Tensor& x, const params::Pass& /*pass*/) {
        return job_.model().token_logits(x.narrow(0, *position, 1));
      };
    }
    at::Tensor output = loaded_->engine().infer(shape, inputs, data, head, key_values).to(at::kFloat);
    if (!output.isfinite().all().item<bool>()) {
      throw DivergenceError("the model's output is not finite in {}. Its weights are too large for that type",
                            name_of(job_.config().precision.parameters));
    }
    return output;
  }

  std::int64_t row_multiple() override { return device().runs_ahead() ? 64 : 1; }

 private:
  comm::Device& device() {
    const log::Quiet quiet;  // The CPU is a fair choice here, and needs no warning.
    if (!device_) device_ = comm::open_device(world_, job_.config());
    return *device_;
  }

  const comm::World& world_;
  Job& job_;
  std::unique_ptr<comm::Device> device_;
  std::optional<LoadedJob> loaded_;
};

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

tasks::Prediction predict(config::Request request, tasks::Query query) {
  const comm::World world = comm::World::alone();
  Job job = open_for_prediction(world, std::move(request));
  const tasks::TaskKind& kind = task_of(job.config().model);
  query.usage = kind.usage;
  if (job.weights_config()) query.saved = saved_options(*job.weights_config());
  for (const auto& [flag, value] : query.flags) {
    if (std::ranges::count(kind.flags, flag, &tasks::QueryFlag::name) == 0)
      throw InputError(
          "{} is for another kind of model or another model.task: this model {}, and no other input", flag,
          kind.usage);
  }
  LazyPredictor model(world, job);
  return job.task().predict(query, model);
}

}  // namespace dstrain::job
