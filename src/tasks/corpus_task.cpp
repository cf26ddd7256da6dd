#include "tasks/corpus_task.h"

#include <algorithm>

#include "base/units.h"
#include "data/first_release.h"
#include "data/splits/hold_out.h"
#include "data/splits/splits.h"
#include "data/table/formats.h"
#include "ops/packed_batch.h"

namespace dstrain::tasks {

CorpusTask::CorpusTask(data::Tokenizer tokenizer, const data::Template& separators, Windows windows,
                       const data::Column& text, const config::Config& config, const TaskRequest& request)
    : tokenizer_(std::move(tokenizer)), windows_(windows), options_(config.data) {
  if (options_.max_examples &&
      *options_.max_examples < std::numeric_limits<std::int64_t>::max() / windows.width)
    most_tokens_ = *options_.max_examples * windows.width;
  for (const Split split : {Split::kTrain, Split::kEval}) {
    if (split == Split::kTrain ? !request.with_training_data : !data::has_evaluation(options_)) continue;
    const std::vector<data::DataFile> files =
        list_files(source_of(split, options_), data::kCorpusFormat, config);
    corpora_.emplace(split, data::Corpus::open(split, files, tokenizer_, separators, options_, request.cache,
                                               most_tokens_, text));
    if (split == Split::kTrain) training_files_ = files;
  }
}

std::uint64_t CorpusTask::fingerprint(Split split) const {
  return sample_count(split) == 0 ? 0 : corpora_.at(split).fingerprint();
}

std::vector<std::uint64_t> CorpusTask::first_release_fingerprints(const fs::path& saved) const {
  const auto was_prose = [](const data::DataFile& file) {
    return data::is_named_table(file.path) && !data::is_named_json(file.path);
  };
  if (corpora_.at(Split::kTrain).had_entities() || std::ranges::any_of(training_files_, was_prose)) return {};
  return data::first_release::corpus_fingerprints(training_files_, saved, options_, most_tokens_);
}

std::vector<std::string> CorpusTask::describe() const {
  std::vector<std::string> lines;
  lines.reserve(corpora_.size());
  for (const auto& [split, text] : corpora_) {
    lines.push_back(fmt::format("{}: documents {}, tokens {}, samples {}{}", title_of(split),
                                format_count(text.document_count()), format_count(text.size()),
                                format_count(sample_count(split)), describe_cache(text.cache())));
  }
  return lines;
}

std::int64_t CorpusTask::sample_count(Split split) const {
  return corpora_.contains(split) ? (corpora_.at(split).size() - windows_.fewest) / windows_.width + 1 : 0;
}

std::string CorpusTask::sample_name(std::int64_t index) const {
  const std::int64_t first = index * windows_.width;
  return fmt::format("tokens {}-{}", first, first + window_size(Split::kTrain, index) - 1);
}

std::int32_t CorpusTask::window_size(Split split, std::int64_t index) const {
  return static_cast<std::int32_t>(
      std::min(windows_.width, corpora_.at(split).size() - index * windows_.width));
}

CorpusTask::Tokens CorpusTask::window(Split split, std::int64_t index) const {
  return corpora_.at(split).tokens(index * windows_.width, window_size(split, index));
}

std::int64_t CorpusTask::input_size(const params::BatchShape& shape) const {
  return ops::PackedBatch::buffer_size(shape);
}

void CorpusTask::write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const {
  std::vector<TokenExample> examples;
  examples.reserve(batch.samples.size());
  for (const Sample& sample : batch.samples)
    examples.push_back(example(batch.split, sample.index, batch.step));
  write_examples(batch, examples, buffer);
}

std::string CorpusTask::reduce(const MicroBatch& batch, const at::Tensor& output) const {
  std::int64_t labels = 0;
  for (const Sample& sample : batch.samples) labels += labels_in(batch.split, sample.index);
  return reduce_losses(output, labels);
}

Evaluation CorpusTask::score(std::string_view records, const std::optional<fs::path>& /*folder*/) const {
  return score_losses(records);
}

}  // namespace dstrain::tasks
