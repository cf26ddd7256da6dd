#pragma once

#include <map>

#include "data/labelled/dataset.h"
#include "tasks/class_scores.h"

namespace dstrain::tasks {

/// The keys that text-classify and token-classify share.
struct LabelledOptions {
  std::int64_t max_length = 0;
  std::vector<std::string> labels;

  static void declare(config::KeyTable& keys);
  static LabelledOptions read(config::Values& values, const config::Model& model);

  bool operator==(const LabelledOptions&) const = default;
};

/// Their `TaskSchema::recipe`, which goes on top of a model's optimizer. It names no data, since that is what
/// a user brings. Such files are often small, so the batch is small too.
inline constexpr const char* kLabelledRecipe = R"({
  "data": {"train": null, "eval": null, "max_length": 512, "doc_stride": null, "max_query_length": null,
           "max_answer_length": null},
  "train": {"epochs": 5, "eval_batch_size": 32},
  "train_batch_size": 16
})";

/// A task whose samples have a class at some of their tokens. It keeps the data and the classes.
class LabelledTask : public Task {
 public:
  [[nodiscard]] std::int64_t vocabulary_size() const final { return tokenizer_.vocabulary_size(); }
  [[nodiscard]] std::vector<std::string> class_names() const final { return classes_.names(); }
  [[nodiscard]] const tokenizer::Tokenizer* tokenizer() const final { return &tokenizer_; }
  [[nodiscard]] Batching batching() const final { return {.length = length_, .ragged = true}; }
  [[nodiscard]] std::uint64_t fingerprint(Split split) const final;
  [[nodiscard]] std::vector<std::string> describe() const final;

  [[nodiscard]] std::int64_t sample_count(Split split) const final;
  [[nodiscard]] std::int32_t token_count(Split split, std::int64_t index) const final;
  [[nodiscard]] std::int64_t label_count(std::int64_t index) const final;
  [[nodiscard]] std::string sample_name(std::int64_t index) const final;

  [[nodiscard]] std::int64_t input_size(const params::BatchShape& shape) const final;
  void write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const final;
  /// A `ClassOutcome` for each label, whose index counts the labels of the evaluation data.
  [[nodiscard]] std::string reduce(const MicroBatch& batch, const at::Tensor& output) const final;

 protected:
  /// What differs between the tasks.
  struct Source {
    data::SampleEncoder::Kind kind;
    const data::DataFormat* format;
    std::vector<data::Column> columns;
    decltype(data::LabelledSpec::read) read;
    /// If set, it may refuse the training labels where they are to decide the classes.
    void (*check_labels)(const FoundLabels& training) = nullptr;
  };

  /// The examples of one split, among those of its files.
  struct Part {
    std::shared_ptr<const data::LabelledDataset> data;
    std::vector<std::int64_t> examples;
    std::vector<std::int64_t> samples;
    std::vector<std::int64_t> labels_before;  ///< For each of `samples`.
    std::vector<std::int32_t> class_ids;      ///< For each of the data's labels.
  };

  LabelledTask(const Source& source, const LabelledOptions& options, const config::Config& config,
               const TaskRequest& request);

  [[nodiscard]] const Classes& classes() const { return classes_; }
  /// Null for a split that was not opened.
  [[nodiscard]] const Part* part(Split split) const {
    return parts_.contains(split) ? &parts_.at(split) : nullptr;
  }

  struct ExampleLogits {
    at::Tensor logits;  ///< [labels, classes].
    bool is_cut = false;
  };
  /// For each of the `examples`, as `LabelledExample::texts`. Throws InputError if the classes are unknown.
  [[nodiscard]] std::vector<ExampleLogits> logits_of(std::span<const std::vector<std::string>> examples,
                                                     const Query& query, Predictor& model) const;

 private:
  void choose_examples(Split split, const config::Data& options);
  [[nodiscard]] bool pools() const { return encoder_.kind() != data::SampleEncoder::Kind::kWords; }
  [[nodiscard]] const data::LabelledDataset::SampleRecord& record_of(Split split, std::int64_t index) const;
  /// With classes for labels.
  [[nodiscard]] std::vector<data::LabelledSample> samples_of(const MicroBatch& batch) const;
  [[nodiscard]] at::Tensor labelled_logits(std::span<const data::LabelledSample> samples,
                                           const at::Tensor& output) const;

  tokenizer::Tokenizer tokenizer_;
  data::SampleEncoder encoder_;
  std::map<Split, Part> parts_;
  Classes classes_;
  std::int64_t length_ = 0;  ///< Enough for the longest sample.
};

}  // namespace dstrain::tasks
