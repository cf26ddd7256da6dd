// Language modelling: predicting each next token of a corpus, and continuing a text.

#include "data/squad/synthetic.h"
#include "models/heads.h"
#include "tasks/columns.h"
#include "tasks/corpus_task.h"
#include "tasks/generation.h"
#include "tasks/max_length.h"

namespace dstrain::tasks::lm {
namespace {

struct Options {
  std::int64_t max_length = 0;
  data::Column text;

  bool operator==(const Options&) const = default;
};

/// Each token of a window but the last predicts the next, as in Transformers with the inputs as labels.
class NextToken final : public CorpusTask {
 public:
  NextToken(const data::Tokenizer& tokenizer, const config::Config& config, const TaskRequest& request)
      : CorpusTask(tokenizer, data::decoder_documents(tokenizer),
                   {.width = config.data.options.as<Options>().max_length, .fewest = 2},
                   config.data.options.as<Options>().text, config, request),
        seed_(config.train.seed),
        text_(config.data.options.as<Options>().text) {}

  [[nodiscard]] Batching batching() const override { return {.length = window_width()}; }
  [[nodiscard]] std::int32_t token_count(Split split, std::int64_t index) const override {
    return window_size(split, index);
  }
  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override {
    return continued(query.text("--text"), /*row=*/0, query, model);
  }
  [[nodiscard]] InputFormat input_format() const override {
    return {.columns = {{text_.key, text_.given}}, .is_batched = false};
  }
  [[nodiscard]] std::vector<Prediction> predict_rows(std::span<const InputRow> rows, const Query& query,
                                                     Predictor& model) const override {
    return {continued(rows.front().text(text_.key), rows.front().number, query, model)};
  }

 private:
  [[nodiscard]] Prediction continued(std::string text, std::int64_t row, const Query& query,
                                     Predictor& model) const;
  [[nodiscard]] TokenExample example(Split split, std::int64_t index, std::int64_t /*step*/) const override {
    const Tokens ids = window(split, index);
    return {ids, {ids.begin() + 1, ids.end()}};
  }
  [[nodiscard]] std::int64_t labels_in(Split split, std::int64_t index) const override {
    return window_size(split, index) - 1;
  }

  std::uint64_t seed_;
  data::Column text_;
};

// The end of a document ends the text.
Prediction NextToken::continued(std::string text, std::int64_t row, const Query& query,
                                Predictor& model) const {
  const std::int32_t end_of_text = data::end_of_text_id(*tokenizer());
  Tokens ids = tokenizer()->single_template().before;
  std::ranges::copy(tokenizer()->ids_of(text), std::back_inserter(ids));
  if (ids.empty()) ids.push_back(end_of_text);
  const auto ends_at = [&](std::int32_t id) { return id == end_of_text; };
  const Continuation more =
      generate(ids, {.seed = seed_, .row = row, .usual_count = 40, .ends_at = ends_at}, query, *this, model);
  // The first token of a text may stand for less than it does later: Llama's loses its space.
  if (text.empty()) return more.with_text(tokenizer()->decode(more.added));
  for (const std::int32_t id : more.added) text += tokenizer()->text_of(id);
  return more.with_text(text);
}

void declare(config::KeyTable& keys) {
  declare_max_length(keys);
  declare_columns(keys, "text");
}

config::Options read(config::Values& values, const config::Model& model) {
  return config::Options::of(Options{read_max_length(values, model), read_column(values, "text")});
}

std::unique_ptr<Task> open(const config::Config& config, const TaskRequest& request) {
  return std::make_unique<NextToken>(
      request.tokenizer ? data::Tokenizer::load(*request.tokenizer) : data::byte_tokenizer(), config,
      request);
}

}  // namespace

extern TaskKind kind() {
  return {.schema = {"lm", models::heads::kNextToken, /*reads_text=*/true, declare, read},
          .open = open,
          .format = &data::kCorpusFormat,
          .flags = {kTextFlag, kMaxNewTokensFlag, kTemperatureFlag, kTopPFlag, kSeedFlag},
          .usage = "continues texts. Give it --text"};
}

}  // namespace dstrain::tasks::lm
