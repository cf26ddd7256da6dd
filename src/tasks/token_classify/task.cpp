// Token classification: a tag for each word of a sentence, scored by the entities that the tags mark.

#include <algorithm>

#include "base/error.h"
#include "data/labelled/conll.h"
#include "data/table/row.h"
#include "models/heads.h"
#include "tasks/columns.h"
#include "tasks/labelled_task.h"
#include "tasks/token_classify/entities.h"
#include "tasks/token_classify/sentence.h"

namespace dstrain::tasks::token_classify {
namespace {

struct Options {
  LabelledOptions shared;
  data::WordColumns columns;
  data::Column text;  ///< For `predict`, where the words have yet to be split.

  bool operator==(const Options&) const = default;
};

void declare(config::KeyTable& keys) {
  LabelledOptions::declare(keys);
  declare_columns(keys, "text tokens tags");
}

config::Options read(config::Values& values, const config::Model& model) {
  return config::Options::of(Options{LabelledOptions::read(values, model),
                                     {read_column(values, "tokens"), read_column(values, "tags")},
                                     read_column(values, "text")});
}

Sentence sentence_of(const InputRow& row) {
  if (row.fields.contains("tokens")) return {.words = row.fields.at("tokens")};
  if (row.fields.contains("text")) return Sentence::of_text(row.text("text"));
  throw InputError(
      R"({}: there is no column "tokens" or "text", only {}; name the right one in data.columns.tokens or data.columns.text)",
      row.place, data::list_columns(row.cells.dict()->entries));
}

class TokenClasses final : public LabelledTask {
 public:
  TokenClasses(const Options& options, const config::Config& config, const TaskRequest& request)
      : LabelledTask(source_of(options.columns), options.shared, config, request), options_(options) {
    const Part* training = part(Split::kTrain);
    if (training == nullptr || training->data->most_texts() > 1) return;
    throw InputError(
        "{}: every sentence of data.train has one word. A table has a sentence in each row, and CoNLL a word "
        "on "
        "each line and a blank line after each sentence",
        sample_name(0));
  }

  // A long sentence is scored whole, whatever windows it was read in.
  [[nodiscard]] Evaluation score(std::string_view records,
                                 const std::optional<fs::path>& /*folder*/) const override {
    std::vector<ClassOutcome> words = from_bytes<ClassOutcome>(records);
    std::ranges::sort(words, {}, &ClassOutcome::index);
    const Part& scored = *part(Split::kEval);
    std::vector<std::int64_t> starts;
    for (std::int64_t sample = 0; const std::int64_t example : scored.examples) {
      starts.push_back(scored.labels_before[sample]);
      sample += scored.data->examples()[example].sample_count;
    }
    Evaluation evaluation = score_entities(words, starts, classes());
    evaluation.confusion = confusion_of(words, classes());
    return evaluation;
  }

  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override {
    const InputRow row{.fields = {{"text", query.text("--text")}}};
    if (sentence_of(row).words.empty()) throw InputError("--text has no word to tag");
    return predict_rows({&row, 1}, query, model).front();
  }

  [[nodiscard]] InputFormat input_format() const override {
    const auto read_conll = [tokens = options_.columns.tokens](const fs::path& input,
                                                               const RowVisitor& visit) {
      if (!fs::is_regular_file(input) || data::layout_of(input) != data::Layout::kConll) return false;
      data::ConllReader reader(input, tokens, std::nullopt);
      while (const std::optional<data::LabelledExample> sentence = reader.next())
        visit({.place = data::describe_place(input, sentence->place.line),
               .fields = {{"tokens", sentence->texts}}});
      return true;
    };
    return {{{"text", options_.text.given, /*required=*/false},
             {"tokens", options_.columns.tokens.given, /*required=*/false, InputColumn::Content::kList}},
            read_conll};
  }

  [[nodiscard]] std::vector<Prediction> predict_rows(std::span<const InputRow> rows, const Query& query,
                                                     Predictor& model) const override {
    std::vector<Sentence> sentences;
    std::vector<std::vector<std::string>> words;
    for (const InputRow& row : rows) words.push_back(sentences.emplace_back(sentence_of(row)).words);
    std::vector<Prediction> predictions;
    for (const auto& [logits, is_cut] : logits_of(words, query, model)) {
      predictions.push_back(sentences[predictions.size()].tagged(logits, classes(), query.top));
      predictions.back().is_truncated = is_cut;
    }
    return predictions;
  }

 private:
  static Source source_of(const data::WordColumns& columns) {
    return {data::SampleEncoder::Kind::kWords,
            &data::kSentenceFormat,
            {columns.tokens, columns.tags},
            [&](std::span<const data::DataFile> files, Split split, const data::TakeExample& take) {
              return read_tagged_sentences(files, split, columns, take);
            },
            refuse_odd_tags};
  }

  Options options_;
};

std::unique_ptr<Task> open(const config::Config& config, const TaskRequest& request) {
  return std::make_unique<TokenClasses>(config.data.options.as<Options>(), config, request);
}

}  // namespace

extern TaskKind kind() {
  return {.schema = {.name = "token-classify",
                     .head = models::heads::kTokenClass,
                     .reads_text = true,
                     .declare = declare,
                     .read = read,
                     .recipe = kLabelledRecipe,
                     .scores = {{"f1"},
                                {"precision"},
                                {"recall"},
                                {"accuracy"},
                                {"loss", config::Score::Better::kLower}}},
          .open = open,
          .format = &data::kSentenceFormat,
          .flags = {kTextFlag},
          .usage = "tags words. Give it --text"};
}

}  // namespace dstrain::tasks::token_classify
