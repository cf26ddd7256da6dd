// Extractive question answering on SQuAD: its samples, and its exact match and F1.

#include <map>

#include "base/units.h"
#include "data/first_release.h"
#include "data/splits/hold_out.h"
#include "data/splits/splits.h"
#include "data/squad/dataset.h"
#include "data/squad/synthetic.h"
#include "tasks/squad/answer.h"
#include "tasks/squad/keys.h"

namespace dstrain::tasks::squad {
namespace {

using data::SquadDataset;

Evaluation to_evaluation(const data::SquadScore& score) {
  return {score.count, {{"exact_match", score.exact_match}, {"f1", score.f1}}};
}

class Squad final : public Task {
 public:
  Squad(const config::Config& config, const TaskRequest& request)
      : tokenizer_(request.tokenizer ? data::Tokenizer::load(*request.tokenizer)
                                     : data::synthetic_tokenizer()),
        options_(config.data),
        windows_(config.data.options.as<data::SquadOptions>().windows) {
    if (request.with_training_data) {
      training_files_ = list_files(Split::kTrain, data::kSquadFormat, config);
      train_ = open_split(Split::kTrain, training_files_, request);
    }
    if (data::has_evaluation(options_))
      eval_ = open_split(Split::kEval,
                         list_files(source_of(Split::kEval, options_), data::kSquadFormat, config), request);
  }

  [[nodiscard]] std::int64_t vocabulary_size() const override { return tokenizer_.vocabulary_size(); }
  [[nodiscard]] const data::Tokenizer* tokenizer() const override { return &tokenizer_; }
  [[nodiscard]] Batching batching() const override { return {.length = windows_.max_length, .ragged = true}; }

  [[nodiscard]] std::uint64_t fingerprint(Split split) const override {
    return sample_count(split) == 0 ? 0 : fingerprints_.at(split);
  }

  [[nodiscard]] std::vector<std::uint64_t> first_release_fingerprints(const fs::path& saved) const override {
    if (train_->recounted_line_ends()) return {};
    return data::first_release::squad_fingerprints(training_files_, saved, windows_, options_);
  }

  [[nodiscard]] std::vector<std::string> describe() const override {
    std::vector<std::string> lines;
    for (const Split split : {Split::kTrain, Split::kEval}) {
      if (sample_count(split) == 0) continue;
      lines.push_back(fmt::format("{}: questions {}, windows {}{}", title_of(split),
                                  format_count(dataset(split).question_count()),
                                  format_count(sample_count(split)), describe_cache(dataset(split).cache())));
    }
    return lines;
  }

  [[nodiscard]] std::int64_t sample_count(Split split) const override {
    return (split == Split::kTrain ? train_ : eval_) ? dataset(split).size() : 0;
  }
  [[nodiscard]] std::int32_t token_count(Split split, std::int64_t index) const override {
    return dataset(split).token_count(index);
  }
  [[nodiscard]] std::int64_t label_count(std::int64_t /*index*/) const override { return 1; }
  [[nodiscard]] std::string sample_name(std::int64_t index) const override {
    return std::string(train_->question_id(index));
  }

  [[nodiscard]] std::int64_t input_size(const params::BatchShape& shape) const override {
    return ops::PackedBatch::buffer_size(shape);
  }

  void write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const override {
    const std::vector<Sample>& samples = batch.samples;
    std::vector<data::Window> windows(samples.size());
    std::vector<ops::PackedBatch::Sequence> sequences(samples.size());
    for (std::size_t i = 0; i < samples.size(); ++i) {
      const data::Window& window = windows[i] = dataset(batch.split).window(samples[i].index);
      sequences[i] = {
          window.ids, window.second_segment, {window.start_label, window.end_label}, samples[i].place};
    }
    ops::PackedBatch::write(batch.shape, sequences, buffer);
  }

  [[nodiscard]] std::string reduce(const MicroBatch& batch, const at::Tensor& output) const override {
    const std::span logits(output.const_data_ptr<float>(), output.numel());
    std::vector<WindowAnswer> answers;
    std::int64_t row = 0;
    for (const Sample& sample : batch.samples) {
      const std::int32_t tokens = eval_->token_count(sample.index);
      answers.push_back({sample.index, eval_->best_span(sample.index, logits.subspan(row, tokens),
                                                        logits.subspan(output.size(1) + row, tokens))});
      row += tokens;
    }
    return to_bytes(answers);
  }

  [[nodiscard]] Evaluation score(std::string_view records,
                                 const std::optional<fs::path>& folder) const override {
    std::vector<data::AnswerSpan> spans(eval_->size());
    DS_ASSERT(records.size() == spans.size() * sizeof(WindowAnswer));
    for (const auto& [window, span] : from_bytes<WindowAnswer>(records)) spans.at(window) = span;
    const data::Predictions predictions = eval_->predictions(spans);
    if (folder) data::write_predictions(*folder / "predictions.json", predictions);
    return to_evaluation(eval_->score(predictions));
  }

  [[nodiscard]] std::int64_t scoring_fingerprint() const override { return windows_.max_answer_length; }

  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override {
    return answer(query, model, *this, windows_);
  }
  [[nodiscard]] InputFormat input_format() const override {
    return question_format(options_.options.as<data::SquadOptions>().columns);
  }
  [[nodiscard]] std::vector<Prediction> predict_rows(std::span<const InputRow> rows, const Query& query,
                                                     Predictor& model) const override {
    return answer_rows(rows, query, model, *this, windows_);
  }

  [[nodiscard]] models::HubConfig::Values training_facts() const override {
    if (!train_ || !train_->is_version_2()) return {};
    return {{kMayAbstain, true}};
  }

 private:
  struct WindowAnswer {
    std::int64_t window = 0;
    data::AnswerSpan span;
  };

  std::unique_ptr<SquadDataset> open_split(Split split, std::span<const data::DataFile> files,
                                           const TaskRequest& request) {
    auto opened = std::make_unique<SquadDataset>(
        SquadDataset::open(split, files, tokenizer_, windows_, options_, request.cache,
                           options_.options.as<data::SquadOptions>().columns));
    fingerprints_[split] = opened->fingerprint(split);
    return opened;
  }
  [[nodiscard]] const SquadDataset& dataset(Split split) const {
    return split == Split::kTrain ? *train_ : *eval_;
  }

  data::Tokenizer tokenizer_;
  config::Data options_;
  data::WindowOptions windows_;
  std::vector<data::DataFile> training_files_;
  std::map<Split, std::uint64_t> fingerprints_;
  std::unique_ptr<SquadDataset> train_;
  std::unique_ptr<SquadDataset> eval_;
};

std::unique_ptr<Task> open(const config::Config& config, const TaskRequest& request) {
  return std::make_unique<Squad>(config, request);
}

Evaluation score_file(const fs::path& predictions, const config::Config& config) {
  return to_evaluation(data::score_predictions_file(predictions, config,
                                                    config.data.options.as<data::SquadOptions>().columns));
}

}  // namespace

extern TaskKind kind() {
  return {.schema = schema(),
          .open = open,
          .format = &data::kSquadFormat,
          .flags = {{"--question", "A question about the context"},
                    {"--context", "The text that holds the answer"},
                    {"--context-file", "A file with that text", QueryFlag::Type::kFile}},
          .usage = "answers questions. Give it --question with --context or --context-file",
          .score_file = score_file};
}

}  // namespace dstrain::tasks::squad
