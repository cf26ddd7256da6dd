#include "engine/loaded_job.h"

#include <algorithm>
#include <numeric>

#include "base/log.h"
#include "engine/guard.h"
#include "engine/weights.h"

namespace dstrain::engine {

LoadedJob::LoadedJob(const comm::World& world, Job& job, comm::Device& device,
                     const checkpoint::Reader* resumed)
    : world_(&world),
      task_(&job.task()),
      batcher_(job.config(), job.task(), {world.rank(), world.size(), device.runs_ahead()}) {
  // Memory or a disk may fail on some ranks only.
  world.together([&] { engine_ = std::make_unique<Engine>(job, batcher_, device); });
  guard(world, device, [&] { load_weights(world, job, engine_->units(), device, resumed); });
}

std::optional<tasks::Evaluation> LoadedJob::evaluate(const std::optional<fs::path>& folder,
                                                     const std::function<void()>& before_pass) {
  engine_->gather_weights();
  std::string digests;
  const std::int64_t passes = batcher_.evaluation_passes();
  for (std::int64_t pass = 0; pass < passes; ++pass) {
    if (before_pass) before_pass();
    log::status(fmt::format("evaluating: {}%", 100 * pass / passes));
    const MicroBatch batch = batcher_.evaluation_pass(pass);
    digests += task_->digest(batch, engine_->infer(batch));
  }
  const std::vector<std::string> of_ranks = world_->all_gather(digests);
  std::optional<tasks::Evaluation> evaluation;
  world_->on_leader([&] {
    evaluation = task_->score(std::accumulate(of_ranks.begin(), of_ranks.end(), std::string()), folder);
  });
  return evaluation;
}

bool LoadedJob::outputs_are_finite(std::int64_t step) {
  engine_->gather_weights();
  const bool finite =
      engine_->infer(batcher_.training_step(step).micro_batches.front()).isfinite().all().item<bool>();
  return std::ranges::count(world_->all_gather(finite ? "finite" : ""), "") == 0;
}

}  // namespace dstrain::engine
