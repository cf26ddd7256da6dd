#include "job/workload.h"

#include <algorithm>
#include <map>

#include "data/splits/hold_out.h"
#include "monitor/process.h"
#include "tasks/batching.h"

namespace dstrain::job {
namespace {

using config::Config;
using params::BatchShape;
using tasks::Split;
using Backend = nn::Backend;

/// The libraries' code that training is the first to run, and their own scratch. A model of next to no size
/// grew by about this much between its plan and its end.
constexpr std::int64_t kCodeOfTraining = std::int64_t{16} << 20U;
constexpr std::int64_t kScratchOfLibraries = std::int64_t{8} << 20U;

/// The largest micro-batches of a job's layouts. Those of packed samples depend on the data, and are
/// remembered.
class Shapes {
 public:
  Shapes(const Job& job, bool buckets) : job_(&job), batching_(job.task().batching()), buckets_(buckets) {}

  BatchShape training(const Config& config) {
    if (!is_surveyed(Split::kTrain)) return full(config.batch.micro);
    BatchShape& shape = training_[{config.batch.micro, config.batch.accumulation}];
    if (shape.rows > 0) return shape;
    // A layout that is only being considered is measured on fewer samples.
    Config surveyed = config;
    if (config.batch != job_->config().batch)
      surveyed.train.steps =
          std::min(config.train.steps, kernels::divide_up(kQuickSamples, config.batch.global));
    return shape = batcher_for(surveyed).largest_training_shape();
  }

  BatchShape evaluation(const Config& config) {
    if (!data::has_evaluation(config.data)) return {};
    if (job_->task().sample_count(Split::kEval) == 0) return full(config.train.eval_batch_size);
    BatchShape& largest = evaluation_[{config.train.eval_batch_size, plan::ranks_of(config)}];
    if (largest.rows > 0) return largest;
    const tasks::Batcher batcher = batcher_for(config);
    const std::int64_t enough =
        kernels::divide_up(kQuickSamples, config.train.eval_batch_size * plan::ranks_of(config));
    for (std::int64_t pass = 0; pass < std::min(batcher.evaluation_passes(), enough); ++pass) {
      if (const BatchShape shape = batcher.evaluation_pass(pass).shape; shape.rows > largest.rows)
        largest = shape;
    }
    return largest;
  }

 private:
  using Memo = std::map<std::pair<std::int64_t, std::int64_t>, BatchShape>;
  static constexpr std::int64_t kQuickSamples = 20'000;

  [[nodiscard]] bool is_surveyed(Split split) const {
    return batching_.ragged && job_->task().sample_count(split) > 0;
  }

  [[nodiscard]] tasks::Batcher batcher_for(const Config& config) const {
    return {config, job_->task(), {.ranks = static_cast<int>(plan::ranks_of(config)), .buckets = buckets_}};
  }

  /// Every sample is as long as it may be.
  [[nodiscard]] BatchShape full(std::int64_t samples) const {
    const std::int64_t rows = samples * batching_.length;
    const auto labels = static_cast<std::int64_t>(batching_.labelled_share * static_cast<double>(rows));
    return {rows, samples, batching_.length, labels == 0 ? 0 : std::min(rows, labels + samples),
            batching_.ragged};
  }

  const Job* job_;
  tasks::Batching batching_;
  bool buckets_;
  Memo training_;
  Memo evaluation_;
};

/// Without the data, a sample is as long as it may be.
nn::Extent mean_sample(const tasks::Task& task) {
  constexpr std::int64_t kMostSamples = 10'000;
  const std::int64_t all = task.sample_count(Split::kTrain);
  if (all == 0) {
    const tasks::Batching batching = task.batching();
    const auto length = static_cast<double>(batching.length);
    return {length, batching.labelled_share > 0 ? batching.labelled_share * length : length, length * length};
  }
  const std::int64_t count = std::min(all, kMostSamples);
  const double share = 1 / static_cast<double>(count);
  nn::Extent mean;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t sample = i * all / count;
    const double length = task.token_count(Split::kTrain, sample);
    mean.tokens += share * length;
    mean.labels += share * static_cast<double>(task.label_count(sample));
    mean.pairs_of_tokens += share * length * length;
  }
  return mean;
}

Backend backend_of(const std::optional<comm::Gpu>& gpu) {
  if (!gpu) return Backend::kCpu;
  return gpu->has_flash_attention ? Backend::kGpu : Backend::kGpuWithoutFlashAttention;
}

}  // namespace

plan::Workload workload_of(const Job& job, const std::optional<comm::Gpu>& gpu) {
  const auto shapes = std::make_shared<Shapes>(job, gpu || job.config().debug.mimic_gpu);
  const monitor::Resident resident = monitor::resident_bytes();
  plan::Workload workload{
      .model = &job.model(),
      .backend = backend_of(gpu),
      .training_shape = [shapes](const Config& config) { return shapes->training(config); },
      .evaluation_shape = [shapes](const Config& config) { return shapes->evaluation(config); },
      .mean_sample = [&job] { return mean_sample(job.task()); },
      .process = resident.own + resident.shared + kCodeOfTraining + kScratchOfLibraries,
      .shared = resident.shared + kCodeOfTraining};
  for (const Split split : {Split::kTrain, Split::kEval}) {
    const at::Tensor data = job.task().resident_data(split);
    if (data.defined()) workload.resident_data += static_cast<std::int64_t>(data.nbytes());
  }
  return workload;
}

}  // namespace dstrain::job
