#pragma once

#include <map>

#include "data/text/corpus.h"
#include "tasks/token_losses.h"

namespace dstrain::tasks {

/// The base of the tasks on plain text. It cuts a corpus into consecutive windows, of which the last may be
/// short, and scores by loss and perplexity.
class CorpusTask : public Task {
 public:
  [[nodiscard]] std::int64_t vocabulary_size() const override { return tokenizer_.vocabulary_size(); }
  [[nodiscard]] const data::Tokenizer* tokenizer() const override { return &tokenizer_; }
  [[nodiscard]] std::uint64_t fingerprint(Split split) const override;
  [[nodiscard]] std::vector<std::uint64_t> first_release_fingerprints(const fs::path& saved) const override;
  [[nodiscard]] std::vector<std::string> describe() const override;
  [[nodiscard]] std::int64_t sample_count(Split split) const override;
  [[nodiscard]] std::int64_t label_count(std::int64_t index) const override {
    return labels_in(Split::kTrain, index);
  }
  [[nodiscard]] std::string sample_name(std::int64_t index) const override;
  [[nodiscard]] std::int64_t input_size(const params::BatchShape& shape) const override;
  void write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const override;
  [[nodiscard]] std::string reduce(const MicroBatch& batch, const at::Tensor& output) const override;
  [[nodiscard]] Evaluation score(std::string_view records,
                                 const std::optional<fs::path>& folder) const override;

 protected:
  using Tokens = std::vector<std::int32_t>;

  struct Windows {
    std::int64_t width;
    std::int64_t fewest;  ///< A last window with fewer tokens than this has no label, and is left out.
  };

  /// `separators` go before, between and after the documents.
  CorpusTask(data::Tokenizer tokenizer, const data::Template& separators, Windows windows,
             const data::Column& text, const config::Config& config, const TaskRequest& request);

  [[nodiscard]] std::int64_t window_width() const { return windows_.width; }
  [[nodiscard]] std::int32_t window_size(Split split, std::int64_t index) const;
  [[nodiscard]] Tokens window(Split split, std::int64_t index) const;

 private:
  [[nodiscard]] virtual TokenExample example(Split split, std::int64_t index, std::int64_t step) const = 0;
  [[nodiscard]] virtual std::int64_t labels_in(Split split, std::int64_t index) const = 0;

  data::Tokenizer tokenizer_;
  Windows windows_;
  config::Data options_;
  std::optional<std::int64_t> most_tokens_;
  std::vector<data::DataFile> training_files_;
  std::map<Split, data::Corpus> corpora_;
};

}  // namespace dstrain::tasks
