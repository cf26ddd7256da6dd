#include "tasks/labelled_task.h"

#include <algorithm>
#include <map>

#include "base/hash.h"
#include "base/log.h"
#include "base/units.h"
#include "data/splits/splits.h"
#include "data/squad/synthetic.h"
#include "ops/pooled_batch.h"
#include "tasks/max_length.h"

namespace dstrain::tasks {
namespace {

using data::LabelledDataset;
using data::LabelledSample;

FoundLabels labels_of(const LabelledDataset& dataset) {
  FoundLabels found{.declared = dataset.declared_classes()};
  for (const auto& [name, first_use] : dataset.labels())
    found.used.push_back({name, dataset.describe(first_use)});
  return found;
}

/// Warns of texts with no word, and of classes with one text: a row of totals or a cut-off label makes those.
/// Throws InputError if no text has a word.
void check_texts(const LabelledDataset& dataset) {
  using Record = LabelledDataset::ExampleRecord;
  const std::span examples = dataset.examples();
  const auto is_wordless = [](const Record& example) { return example.identity.group == data::group_of(""); };
  if (const std::int64_t count = std::ranges::count_if(examples, is_wordless); count > 0) {
    const std::string first = dataset.describe(std::ranges::find_if(examples, is_wordless)->place);
    if (count == std::ssize(examples))
      throw InputError("{}: no text of data.train has a word; name the right column in data.columns.text",
                       first);
    log::warn("data.train has texts with no word: {}, the first at {}", format_count(count), first);
  }
  std::map<std::int64_t, std::int64_t> sizes;
  for (const Record& example : examples) ++sizes[example.identity.label];
  const auto is_alone = [&](const Record& example) { return sizes.at(example.identity.label) == 1; };
  if (const std::int64_t count = std::ranges::count_if(examples, is_alone); count > 0) {
    log::warn("data.train has classes with only one text: {}, the first at {}", format_count(count),
              dataset.describe(std::ranges::find_if(examples, is_alone)->place));
  }
}

/// Samples as `ops::PackedBatch` takes them. They must outlive it.
struct LabelledSequences {
  /// Without `places` the samples have no labels, and each labelled row gets the class 0.
  explicit LabelledSequences(std::span<const LabelledSample> samples, std::span<const Sample> places = {})
      : targets(samples.size()) {
    for (std::size_t i = 0; i < samples.size(); ++i) {
      const LabelledSample& sample = samples[i];
      targets[i].assign(sample.rows.back() + 1, -1);
      for (std::size_t j = 0; j < sample.rows.size(); ++j)
        targets[i][sample.rows[j]] = places.empty() ? 0 : sample.labels[j];
      all.push_back({.tokens = sample.ids,
                     .second_segment = sample.second_segment,
                     .sample = places.empty() ? 0 : places[i].place,
                     .targets = targets[i]});
    }
  }

  void write(const params::BatchShape& shape, bool pools, std::span<std::int32_t> buffer) const {
    (pools ? ops::PooledBatch::write : ops::PackedBatch::write)(shape, all, buffer);
  }

  std::vector<std::vector<std::int32_t>> targets;
  std::vector<ops::PackedBatch::Sequence> all;
};

}  // namespace

void LabelledOptions::declare(config::KeyTable& keys) {
  declare_max_length(keys);
  declare_labels(keys);
}

LabelledOptions LabelledOptions::read(config::Values& values, const config::Model& model) {
  return {read_max_length(values, model), read_labels(values)};
}

LabelledTask::LabelledTask(const Source& source, const LabelledOptions& options, const config::Config& config,
                           const TaskRequest& request)
    : tokenizer_(data::tokenizer_for(source.kind, request.tokenizer
                                                      ? tokenizer::Tokenizer::load(*request.tokenizer)
                                                      : data::synthetic_tokenizer())),
      encoder_(source.kind, tokenizer_, options.max_length) {
  const auto open = [&](Split split) {
    const Split files = data::source_of(split, config.data);
    parts_[split].data = files != split && parts_.contains(files)
                             ? parts_.at(files).data
                             : std::make_shared<const LabelledDataset>(
                                   list_files(files, *source.format, config),
                                   data::LabelledSpec{files, encoder_, source.columns, source.read},
                                   config.data, request.cache);
    choose_examples(split, config.data);
  };
  std::optional<FoundLabels> training;
  if (request.with_training_data) {
    open(Split::kTrain);
    training = labels_of(*parts_.at(Split::kTrain).data);
  }
  classes_ = Classes(options.labels, request.weights_classes, training ? &*training : nullptr);
  if (source.check_labels != nullptr && training && classes_.are_sorted_labels())
    source.check_labels(*training);
  if (training && pools()) check_texts(*parts_.at(Split::kTrain).data);
  if (data::has_evaluation(config.data)) open(Split::kEval);
  for (auto& [split, opened] : parts_) opened.class_ids = classes_.ids_of(labels_of(*opened.data));
  length_ = parts_.empty() ? options.max_length
                           : std::min(options.max_length, kernels::round_up(length_, kernels::kPack));
}

void LabelledTask::choose_examples(Split split, const config::Data& options) {
  Part& chosen = parts_.at(split);
  const std::span records = chosen.data->examples();
  std::vector<data::Example> identities(records.size());
  std::ranges::transform(records, identities.begin(), &LabelledDataset::ExampleRecord::identity);
  chosen.examples = data::examples_of(split, identities, options);
  std::int64_t labels = 0;
  for (const std::int64_t example : chosen.examples) {
    for (std::int64_t i = 0; i < records[example].sample_count; ++i) {
      const auto& sample =
          chosen.data->samples()[chosen.samples.emplace_back(records[example].first_sample + i)];
      chosen.labels_before.push_back(std::exchange(labels, labels + sample.label_count));
      length_ = std::max<std::int64_t>(length_, sample.token_count);
    }
  }
}

std::uint64_t LabelledTask::fingerprint(Split split) const {
  if (part(split) == nullptr) return 0;
  std::vector<std::uint64_t> hashes;
  for (const std::int64_t example : part(split)->examples)
    hashes.push_back(part(split)->data->examples()[example].hash);
  return hash_bytes(std::as_bytes(std::span(hashes)), classes_.fingerprint());
}

std::vector<std::string> LabelledTask::describe() const {
  std::vector<std::string> lines;
  for (const auto& [split, opened] : parts_) {
    const LabelledDataset& dataset = *opened.data;
    std::int64_t tokens = 0;
    for (const std::int64_t sample : opened.samples) tokens += dataset.samples()[sample].token_count;
    const auto cut = std::ranges::count_if(opened.examples, [&](std::int64_t example) {
      return dataset.samples()[dataset.examples()[example].first_sample].is_cut != 0;
    });
    const char* noun = pools() ? (dataset.most_texts() > 1 ? "pairs" : "texts") : "sentences";
    lines.push_back(fmt::format("{}: {} {}, tokens {}, {} {} {} tokens {}{}", title_of(split), noun,
                                format_count(std::ssize(opened.examples)), format_count(tokens), noun,
                                pools() ? "cut to" : "split into windows of", encoder_.max_length(),
                                format_count(cut), describe_cache(dataset.cache())));
  }
  if (!parts_.empty()) lines.push_back(classes_.describe());
  return lines;
}

std::int64_t LabelledTask::sample_count(Split split) const {
  return part(split) != nullptr ? std::ssize(part(split)->samples) : 0;
}

const LabelledDataset::SampleRecord& LabelledTask::record_of(Split split, std::int64_t index) const {
  return parts_.at(split).data->samples()[parts_.at(split).samples.at(index)];
}

std::int32_t LabelledTask::token_count(Split split, std::int64_t index) const {
  return record_of(split, index).token_count;
}

std::int64_t LabelledTask::label_count(std::int64_t index) const {
  return record_of(Split::kTrain, index).label_count;
}

std::string LabelledTask::sample_name(std::int64_t index) const {
  const LabelledDataset& dataset = *parts_.at(Split::kTrain).data;
  return dataset.describe(dataset.examples()[record_of(Split::kTrain, index).example].place);
}

std::int64_t LabelledTask::input_size(const params::BatchShape& shape) const {
  return pools() ? ops::PooledBatch::buffer_size(shape) : ops::PackedBatch::buffer_size(shape);
}

std::vector<LabelledSample> LabelledTask::samples_of(const MicroBatch& batch) const {
  std::vector<LabelledSample> samples;
  for (const Sample& sample : batch.samples) {
    const Part& from = parts_.at(batch.split);
    for (std::int32_t& label : samples.emplace_back(from.data->read(from.samples.at(sample.index))).labels)
      label = from.class_ids.at(label);
  }
  return samples;
}

void LabelledTask::write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const {
  const std::vector<LabelledSample> samples = samples_of(batch);
  LabelledSequences(samples, batch.samples).write(batch.shape, pools(), buffer);
}

/// The rows of the model's output that are for the samples' labels, in order and without padding.
at::Tensor LabelledTask::labelled_logits(std::span<const LabelledSample> samples,
                                         const at::Tensor& output) const {
  std::vector<std::int64_t> rows;
  for (std::int64_t first = 0; const LabelledSample& sample : samples) {
    for (const std::int32_t row : sample.rows) rows.push_back(pools() ? std::ssize(rows) : first + row);
    first += std::ssize(sample.ids);
  }
  return output.narrow(1, 0, classes_.size()).index_select(0, at::tensor(rows, at::kLong)).to(at::kFloat);
}

std::string LabelledTask::reduce(const MicroBatch& batch, const at::Tensor& output) const {
  const std::vector<LabelledSample> samples = samples_of(batch);
  const at::Tensor logits = labelled_logits(samples, output);
  const std::span values(logits.const_data_ptr<float>(), logits.numel());
  std::vector<ClassOutcome> outcomes;
  for (std::size_t i = 0; i < samples.size(); ++i) {
    std::int64_t index = parts_.at(Split::kEval).labels_before[batch.samples[i].index];
    for (const std::int32_t label : samples[i].labels)
      outcomes.push_back(
          outcome_of(index++, label, values.subspan(outcomes.size() * classes_.size(), classes_.size())));
  }
  return to_bytes(outcomes);
}

std::vector<LabelledTask::ExampleLogits> LabelledTask::logits_of(
    std::span<const std::vector<std::string>> examples, const Query& query, Predictor& model) const {
  classes_.require_any();
  std::vector<LabelledSample> samples;
  std::vector<std::int64_t> label_counts;
  std::vector<ExampleLogits> results;
  for (const std::vector<std::string>& texts : examples) {
    std::vector<LabelledSample> own = encoder_.encode(texts);
    results.push_back({.is_cut = std::ranges::any_of(own, &LabelledSample::is_cut)});
    std::ranges::move(own, std::back_inserter(samples));
    label_counts.push_back(pools() ? 1 : std::ssize(texts));
  }
  std::vector<at::Tensor> logits = {at::empty({0, classes_.size()})};
  for (std::span<const LabelledSample> left = samples; !left.empty();) {
    const std::span batch = left.first(std::min(std::ssize(left), query.batch_size));
    left = left.subspan(batch.size());
    const LabelledSequences sequences(batch);
    const params::BatchShape shape =
        packed_shape(model, {.length = encoder_.max_length(), .ragged = true}, sequences.all);
    std::vector<std::int32_t> inputs(input_size(shape));
    sequences.write(shape, pools(), inputs);
    logits.push_back(labelled_logits(batch, model.run(shape, inputs, {}, std::nullopt, nullptr)));
  }
  const std::vector<at::Tensor> of_examples = at::cat(logits).split_with_sizes(label_counts);
  for (std::size_t i = 0; i < results.size(); ++i) results[i].logits = of_examples[i];
  return results;
}

}  // namespace dstrain::tasks
