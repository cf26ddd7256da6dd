// Masked language modelling: predicting the masked tokens of a corpus, and filling in the masks of a text.

#include "base/hash.h"
#include "data/squad/synthetic.h"
#include "data/text/masking.h"
#include "models/heads.h"
#include "tasks/columns.h"
#include "tasks/corpus_task.h"
#include "tasks/max_length.h"
#include "tasks/mlm/fill.h"

namespace dstrain::tasks::mlm {
namespace {

struct Options {
  std::int64_t max_length = 0;
  double mask_probability = 0;
  data::Column text;

  bool operator==(const Options&) const = default;
};

void declare(config::KeyTable& keys) {
  declare_max_length(keys);
  keys.experiment("mask_probability", config::rules::positive(1), "0.15",
                  "Share of the tokens that mlm predicts")
      .also_called("mlm_probability")
      .saved_with_model();
  declare_columns(keys, "text");
}

config::Options read(config::Values& values, const config::Model& model) {
  return config::Options::of(Options{read_max_length(values, model),
                                     values.take("data.mask_probability").number,
                                     read_column(values, "text")});
}

/// The tokens of a sample that are left for the text.
std::int64_t text_width(const data::Tokenizer& tokenizer, const config::Config& config) {
  const std::int64_t length = config.data.options.as<Options>().max_length;
  const std::int64_t width = length - data::encoder_sample(tokenizer).size();
  if (width < 1)
    throw InputError(
        "data.max_length is {}, which leaves no room beside the tokenizer's special tokens; raise it",
        length);
  return width;
}

/// A sample is a window in the tokenizer's template, such as [CLS] and [SEP]. Training masks it afresh at
/// each step. Evaluation always masks it alike, whatever the seed, so that scores can be compared.
class MaskedTokens final : public CorpusTask {
 public:
  MaskedTokens(const data::Tokenizer& tokenizer, data::Masker masker, const config::Config& config,
               const TaskRequest& request)
      : CorpusTask(tokenizer, data::encoder_documents(tokenizer),
                   {.width = text_width(tokenizer, config), .fewest = 1},
                   config.data.options.as<Options>().text, config, request),
        frame_(data::encoder_sample(tokenizer)),
        masker_(std::move(masker)),
        probability_(config.data.options.as<Options>().mask_probability),
        seed_(config.train.seed),
        text_(config.data.options.as<Options>().text) {}

  [[nodiscard]] std::uint64_t fingerprint(Split split) const override {
    if (sample_count(split) == 0) return 0;
    return CorpusTask::fingerprint(split) + data::fingerprint_of(frame_) + masker_.fingerprint();
  }
  [[nodiscard]] Batching batching() const override {
    return {.length = window_width() + frame_.size(), .ragged = true, .labelled_share = probability_};
  }
  [[nodiscard]] std::int32_t token_count(Split split, std::int64_t index) const override {
    return window_size(split, index) + frame_.size();
  }
  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override {
    const InputRow row{.place = "--text", .fields = {{text_.key, query.text("--text")}}};
    return predict_rows({&row, 1}, query, model).front();
  }
  [[nodiscard]] InputFormat input_format() const override { return {.columns = {{text_.key, text_.given}}}; }
  [[nodiscard]] std::vector<Prediction> predict_rows(std::span<const InputRow> rows, const Query& query,
                                                     Predictor& model) const override {
    return fill_masks(rows, query, model, *this, frame_);
  }

 private:
  [[nodiscard]] Tokens framed(Tokens ids) const {
    ids.insert(ids.begin(), frame_.before.begin(), frame_.before.end());
    ids.insert(ids.end(), frame_.after.begin(), frame_.after.end());
    return ids;
  }
  [[nodiscard]] TokenExample example(Split split, std::int64_t index, std::int64_t step) const override {
    const std::int64_t identity[] = {step, index};
    auto [masked, targets] =
        masker_.mask(framed(window(split, index)),
                     hash_bytes(std::as_bytes(std::span(identity)), split == Split::kTrain ? seed_ : 0));
    return {std::move(masked), std::move(targets)};
  }
  [[nodiscard]] std::int64_t labels_in(Split split, std::int64_t index) const override {
    return masker_.count(window(split, index));
  }

  data::Template frame_;
  data::Masker masker_;
  double probability_;
  std::uint64_t seed_;
  data::Column text_;
};

std::unique_ptr<Task> open(const config::Config& config, const TaskRequest& request) {
  const data::Tokenizer tokenizer =
      request.tokenizer ? data::Tokenizer::load(*request.tokenizer) : data::synthetic_tokenizer();
  // The masker refuses a tokenizer with no mask token before any text is tokenised.
  return std::make_unique<MaskedTokens>(
      tokenizer, data::Masker(tokenizer, config.data.options.as<Options>().mask_probability), config,
      request);
}

}  // namespace

extern TaskKind kind() {
  return {.schema = {"mlm", models::heads::kMaskedToken, /*reads_text=*/true, declare, read},
          .open = open,
          .format = &data::kCorpusFormat,
          .flags = {kTextFlag},
          .usage = "fills in masked words. Give it --text with [MASK] in it"};
}

}  // namespace dstrain::tasks::mlm
