// Masked language modelling: predicting the masked tokens of a corpus, and filling in the masks of a text.

#include "base/hash.h"
#include "data/squad/synthetic.h"
#include "data/text/masking.h"
#include "models/heads.h"
#include "tasks/columns.h"
#include "tasks/corpus_task.h"
#include "tasks/max_length.h"
#include "tasks/prediction.h"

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
        seed_(config.train.seed) {}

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
  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override;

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
};

// Each mask sees the window of tokens around it, with the other masks unfilled.
Prediction MaskedTokens::predict(const Query& query, Predictor& model) const {
  const std::string text = query.text("--text");
  const std::vector<tokenizer::Token> tokens = tokenizer()->encode(text);
  const std::int64_t width = std::min(std::ssize(tokens), window_width());
  const std::int32_t mask = tokenizer()->id_of(tokenizer::Role::kMask).value();
  Prediction prediction{.json = {{"text", ""}}};
  std::size_t copied = 0;
  for (std::int64_t place = 0; place < std::ssize(tokens); ++place) {
    if (tokens[place].id != mask) continue;
    const std::int64_t first = std::clamp<std::int64_t>(place - width / 2, 0, std::ssize(tokens) - width);
    Tokens ids(width);
    std::ranges::transform(std::span(tokens).subspan(first, width), ids.begin(), &tokenizer::Token::id);
    const std::vector<Candidate>& candidates = prediction.candidates.emplace_back(
        likeliest(logits_at(model, *this, framed(ids), std::ssize(frame_.before) + place - first), query.top,
                  [&](std::int32_t id) { return std::string(tokenizer()->token_of(id)); }));
    prediction.json["masks"].push_back(json_of(candidates));
    // The mask token may have taken the space before it.
    const std::size_t begin = text.find_first_not_of(" \t\r\n", tokens[place].begin);
    prediction.text += text.substr(copied, begin - copied);
    const std::string word = tokenizer()->text_of(static_cast<std::int32_t>(candidates.front().id));
    if (!word.starts_with(' '))
      prediction.text.erase(prediction.text.find_last_not_of(' ') + 1);  // It continues a word.
    prediction.text += word.substr(word.starts_with(' ') ? 1 : 0);
    copied = tokens[place].end;
  }
  if (prediction.candidates.empty())
    throw InputError("this model fills in masked words, and --text has none. Write {} for each",
                     tokenizer()->token_of(mask));
  prediction.text += text.substr(copied);
  prediction.json["text"] = prediction.text;
  return prediction;
}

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
