#include "tasks/batching.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace dstrain::tasks {
namespace {

using Bins = std::vector<std::vector<std::int64_t>>;

Bins assign_in_order(std::int64_t samples, std::int64_t bin_count, std::int64_t capacity) {
  Bins bins(bin_count);
  for (std::int64_t place = 0; place < samples; ++place) bins[place / capacity].push_back(place);
  return bins;
}

/// With `buckets`, each count of rows has four counts of labels, since each pair needs a graph.
void fit_label_rows(params::BatchShape& shape, std::int64_t labels, bool buckets) {
  const std::int64_t step =
      kernels::round_up(buckets ? kernels::divide_up(shape.rows, 4) : 1, kernels::kPack);
  shape.label_rows = std::min(shape.label_rows, kernels::round_up(std::max<std::int64_t>(labels, 1), step));
}

}  // namespace

// Experts' capacity sees a whole pass, so where samples go in order, the passes do not depend on the ranks.
Batcher::Batcher(const config::Config& config, const Task& task, Layout layout)
    : config_(&config),
      task_(&task),
      batching_(task.batching()),
      layout_(layout),
      eval_capacity_(std::clamp<std::int64_t>(
          kernels::divide_up(task.sample_count(Split::kEval), batching_.ragged ? layout.ranks : 1), 1,
          config.train.eval_batch_size)) {}

StepPlan Batcher::training_step(std::int64_t step) const {
  const data::SampleOrder order(task_->sample_count(Split::kTrain), config_->train.seed,
                                config_->batch.global);
  StepPlan plan{.step = step, .samples = order.samples_of_step(step - 1)};
  const int workers = config_->diloco ? static_cast<int>(config_->diloco->workers) : 1;
  const int ranks = layout_.ranks / workers;
  const std::int64_t first = std::ssize(plan.samples) * (layout_.rank / ranks) / workers;
  // A worker with no sample would step on a gradient of 0, so in so short a batch it shares the next one's.
  const std::int64_t end =
      std::max(first + 1, std::ssize(plan.samples) * (layout_.rank / ranks + 1) / workers);
  plan.micro_batches = assign(Split::kTrain, std::span(plan.samples).subspan(first, end - first),
                              {layout_.rank % ranks, ranks, layout_.buckets}, config_->batch.accumulation,
                              config_->batch.micro);
  for (MicroBatch& batch : plan.micro_batches) {
    batch.step = step;
    for (Sample& sample : batch.samples) sample.place += static_cast<std::int32_t>(first);
  }
  for (std::int64_t place = 0; place < std::ssize(plan.samples); ++place) {
    const std::int64_t tokens = task_->token_count(Split::kTrain, plan.samples[place]);
    const std::int64_t labels = task_->label_count(plan.samples[place]);
    plan.tokens += tokens;
    plan.labels += labels;
    if (place < first || place >= end) continue;
    plan.worker_tokens += tokens;
    plan.worker_labels += labels;
  }
  return plan;
}

params::BatchShape Batcher::largest_training_shape() const {
  // Enough to have seen the longest micro-batches of most runs, in a tenth of a second.
  constexpr std::int64_t kSamplesToSurvey = 200'000;
  const std::int64_t steps =
      std::min(config_->train.steps, kernels::divide_up(kSamplesToSurvey, config_->batch.global));
  params::BatchShape largest;
  for (std::int64_t step = 1; step <= steps; ++step) {
    for (const MicroBatch& batch : training_step(step).micro_batches) {
      if (batch.shape.rows > largest.rows) largest = batch.shape;
    }
  }
  return shape_for(largest.rows, config_->batch.micro);  // With as many labels as it could have.
}

std::int64_t Batcher::evaluation_passes() const {
  return kernels::divide_up(task_->sample_count(Split::kEval), eval_capacity_ * layout_.ranks);
}

MicroBatch Batcher::evaluation_pass(std::int64_t index) const {
  const std::int64_t stride = eval_capacity_ * layout_.ranks;
  std::vector<std::int64_t> samples(std::min(stride, task_->sample_count(Split::kEval) - index * stride));
  std::iota(samples.begin(), samples.end(), index * stride);
  return assign(Split::kEval, samples, layout_, 1, eval_capacity_).front();
}

std::int64_t Batcher::input_capacity() const {
  const auto size_for = [&](std::int64_t samples) {
    return task_->input_size(shape_for(samples * batching_.length, samples));
  };
  return std::max(size_for(config_->batch.micro), size_for(eval_capacity_));
}

std::vector<MicroBatch> Batcher::assign(Split split, std::span<const std::int64_t> samples, Layout among,
                                        std::int64_t passes, std::int64_t capacity) const {
  std::vector<std::int32_t> lengths(samples.size());
  std::ranges::transform(samples, lengths.begin(), [&](std::int64_t sample) {
    return batching_.ragged ? task_->token_count(split, sample) : static_cast<std::int32_t>(batching_.length);
  });
  const Bins bins = batching_.ragged ? data::deal_by_length(lengths, passes * among.ranks, capacity)
                                     : assign_in_order(std::ssize(samples), passes * among.ranks, capacity);

  std::vector<MicroBatch> batches(passes, {.split = split});
  for (std::int64_t pass = 0; pass < passes; ++pass) {
    const auto bin_of = [&](int rank) -> const auto& { return bins[pass * among.ranks + rank]; };
    const bool counts_labels = batching_.counts_labels && split == Split::kTrain;
    std::int64_t most_tokens = 0;
    std::int64_t most_labels = 0;
    for (int rank = 0; rank < among.ranks; ++rank) {
      if (rank != among.rank && !among.buckets) continue;
      std::int64_t tokens = 0;
      std::int64_t labels = 0;
      for (const std::int64_t place : bin_of(rank)) {
        tokens += lengths[place];
        labels += counts_labels ? task_->label_count(samples[place]) : 0;
      }
      most_labels = std::max(most_labels, labels);
      most_tokens = std::max(most_tokens, tokens);
    }
    batches[pass].shape = shape_for(most_tokens, capacity);
    if (counts_labels) fit_label_rows(batches[pass].shape, most_labels, among.buckets);
    for (const std::int64_t place : bin_of(among.rank)) {
      batches[pass].samples.push_back({samples[place], static_cast<std::int32_t>(place)});
    }
  }
  return batches;
}

params::BatchShape Batcher::shape_for(std::int64_t rows, std::int64_t capacity) const {
  constexpr std::int64_t kMostBuckets = 96;
  constexpr std::int64_t kFinestStep = 64;
  const std::int64_t most_rows = capacity * batching_.length;
  const auto even_step = std::bit_ceil<std::uint64_t>(kernels::divide_up(most_rows, kMostBuckets));
  const std::int64_t bucket =
      batching_.ragged ? std::max(kFinestStep, static_cast<std::int64_t>(even_step)) : most_rows;
  const std::int64_t one = batching_.ragged ? 1 : batching_.length;
  params::BatchShape shape{.rows = kernels::round_up(std::max(rows, one), layout_.buckets ? bucket : one),
                           .samples = capacity,
                           .length = batching_.length,
                           .ragged = batching_.ragged};
  if (batching_.labelled_share > 0) {
    const auto labels = static_cast<std::int64_t>(batching_.labelled_share * static_cast<double>(shape.rows));
    shape.label_rows = kernels::round_up(std::min(shape.rows, labels + 1 + capacity), kernels::kPack);
  }
  return shape;
}

}  // namespace dstrain::tasks
