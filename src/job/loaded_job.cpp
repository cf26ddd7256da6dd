#include "job/loaded_job.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/log.h"
#include "comm/device/guard.h"
#include "job/weights.h"
#include "monitor/run_record.h"

namespace dstrain::job {
namespace {

/// Whether all of `tensor` is finite, as a flag on the device, so that the host does not wait. It makes no
/// temporary of the tensor's size.
at::Tensor is_finite(const at::Tensor& tensor) {
  const auto [lowest, highest] = at::aminmax(tensor);
  return at::stack({lowest, highest}).isfinite().all();
}

[[noreturn]] void refuse_overflow(const config::Config& config, const params::Block& block) {
  const DType dtype = config.precision.parameters;
  throw comm::AgreedError(
      ExitStatus::kDiverged,
      fmt::format("the model cannot be scored: in {}, the output of {} is not finite. {}", name_of(dtype),
                  block.name,
                  dtype == DType::kFloat16 ? "Its weights are too large for that type: use bf16 or fp32"
                                           : "Its weights are ruined"));
}

}  // namespace

LoadedJob::LoadedJob(const comm::World& world, Job& job, comm::Device& device, Unloaded /*tag*/)
    : world_(&world),
      job_(&job),
      batcher_(job.config(), job.task(), {world.rank(), world.size(), device.runs_ahead()}) {
  // Memory or a disk may fail on some ranks only.
  world.together([&] {
    engine_ = std::make_unique<engine::Engine>(job.config(), job.model(), job.task(), batcher_, device);
  });
}

LoadedJob::LoadedJob(const comm::World& world, Job& job, comm::Device& device,
                     const checkpoint::Reader* resumed)
    : LoadedJob(world, job, device, Unloaded{}) {
  comm::guard(world, device, [&] { load_weights(world, job, engine_->units(), device, resumed); });
}

LoadedJob::LoadedJob(const comm::World& world, Job& job, comm::Device& device, const fs::path& model)
    : LoadedJob(world, job, device, Unloaded{}) {
  comm::guard(world, device,
              [&] { world.together([&] { load_saved_weights(job, engine_->units(), model); }); });
}

std::optional<tasks::Evaluation> LoadedJob::evaluate(const std::optional<fs::path>& folder,
                                                     const std::function<void()>& before_pass) {
  engine_->gather_weights();
  const std::vector<params::Block>& blocks = job_->model().blocks;
  std::int64_t first_bad = std::ssize(blocks);
  std::string records;
  const std::int64_t passes = batcher_.evaluation_passes();
  for (std::int64_t pass = 0; pass < passes; ++pass) {
    if (before_pass) before_pass();
    log::status(fmt::format("evaluating: {}%", 100 * pass / passes));
    const tasks::MicroBatch batch = batcher_.evaluation_pass(pass);
    // Each block's output is checked. The final one would not do, since ReLU turns NaN into 0.
    std::vector<at::Tensor> are_finite;
    const at::Tensor output =
        engine_->infer(batch, [&](const params::Block& /*block*/, std::string_view /*what*/,
                                  const at::Tensor& tensor) { are_finite.push_back(is_finite(tensor)); });
    const auto bad =
        std::ranges::find(are_finite, false, [](const at::Tensor& is) { return is.item<bool>(); });
    first_bad = std::min(first_bad, bad - are_finite.begin());
    if (first_bad == std::ssize(blocks)) records += job_->task().reduce(batch, output);
  }
  first_bad = std::ranges::min(world_->all_gather(first_bad));
  if (first_bad < std::ssize(blocks)) refuse_overflow(job_->config(), blocks[first_bad]);

  const std::vector<std::string> of_ranks = world_->all_gather(records);
  std::optional<tasks::Evaluation> evaluation;
  world_->on_leader([&] {
    evaluation = job_->task().score(std::accumulate(of_ranks.begin(), of_ranks.end(), std::string()), folder);
    if (folder && !evaluation->confusion.empty())
      write_file_atomically(*folder / monitor::kConfusionFile, evaluation->confusion);
    for (const auto& [name, score] : evaluation->scores) {
      if (!std::isfinite(score))
        throw DivergenceError("the model cannot be scored: its {} is not finite. Its weights are ruined",
                              name);
    }
  });
  return evaluation;
}

LoadedJob::Outputs LoadedJob::try_weights(std::int64_t step) {
  constexpr double kLargestSound = 1e6;  // Outputs are logits or losses, in nats.
  engine_->gather_weights();
  const at::Tensor output = engine_->infer(batcher_.training_step(step).micro_batches.front());
  Outputs own = Outputs::kNotFinite;
  if (output.isfinite().all().item<bool>())
    own = output.to(at::kFloat).abs().gt(kLargestSound).any().item<bool>() ? Outputs::kBlownUp
                                                                           : Outputs::kSound;
  return world_->max(own);
}

}  // namespace dstrain::job
