// Text classification: one class for a text, or for a pair of texts.

#include "base/error.h"
#include "data/table/table_reader.h"
#include "models/heads.h"
#include "tasks/columns.h"
#include "tasks/labelled_task.h"

namespace dstrain::tasks::text_classify {
namespace {

using Kind = data::SampleEncoder::Kind;

/// Among the `training_facts`.
constexpr const char* kReadsPairs = "reads_pairs";

struct Options {
  LabelledOptions shared;
  data::TextColumns columns;

  bool operator==(const Options&) const = default;
};

void declare(config::KeyTable& keys) {
  LabelledOptions::declare(keys);
  declare_columns(keys, "text text_pair label");
}

config::Options read(config::Values& values, const config::Model& model) {
  return config::Options::of(
      Options{LabelledOptions::read(values, model),
              {read_column(values, "text"), read_column(values, "text_pair"), read_column(values, "label")}});
}

/// Whether the model was trained on pairs. None if it is not dstrain's.
std::optional<bool> reads_pairs(const Query& query) {
  const auto saved = query.saved.find(kReadsPairs);
  return saved != query.saved.end() ? std::optional(saved->second == models::HubConfig::Value(true))
                                    : std::nullopt;
}

class TextClasses final : public LabelledTask {
 public:
  TextClasses(const Options& options, const config::Config& config, const TaskRequest& request)
      : LabelledTask(source_of(options.columns, request), options.shared, config, request),
        columns_(options.columns) {
    if (part(Split::kTrain) == nullptr || part(Split::kEval) == nullptr ||
        has_pairs(Split::kTrain) == has_pairs(Split::kEval))
      return;
    throw InputError("{} has pairs of texts, and {} has single ones. Give both the same columns",
                     has_pairs(Split::kTrain) ? "data.train" : "data.eval",
                     has_pairs(Split::kTrain) ? "data.eval" : "data.train");
  }

  [[nodiscard]] Evaluation score(std::string_view records,
                                 const std::optional<fs::path>& /*folder*/) const override {
    return score_classes(from_bytes<ClassOutcome>(records), classes());
  }

  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override {
    InputRow row{.place = "--text", .fields = {{"text", query.text("--text")}}};
    if (query.flags.contains("--text-pair")) {
      if (reads_pairs(query) == false)
        throw InputError("this model was trained on single texts. Leave out --text-pair");
      row.fields["text_pair"] = query.text("--text-pair");
    }
    return predict_rows({&row, 1}, query, model).front();
  }

  [[nodiscard]] InputFormat input_format() const override {
    return {{{"text", columns_.text.given}, {"text_pair", columns_.text_pair.given, /*required=*/false}}};
  }

  [[nodiscard]] std::vector<Prediction> predict_rows(std::span<const InputRow> rows, const Query& query,
                                                     Predictor& model) const override {
    std::vector<std::vector<std::string>> examples;
    for (const InputRow& row : rows) {
      if (reads_pairs(query) == true && !row.fields.contains("text_pair")) {
        throw InputError(
            "{}: this model was trained on pairs of texts, and there is no second one. Give it with "
            "--text-pair, or name a file's column in data.columns.text_pair",
            row.place);
      }
      examples.push_back({row.text("text"), reads_pairs(query) == false ? "" : row.text("text_pair")});
    }
    std::vector<Prediction> predictions;
    for (const auto& [logits, is_cut] : logits_of(examples, query, model))
      predictions.emplace_back(class_prediction(logits[0], classes(), query.top)).is_truncated = is_cut;
    return predictions;
  }

  [[nodiscard]] models::HubConfig::Values training_facts() const override {
    if (part(Split::kTrain) == nullptr) return {};
    return {{kReadsPairs, has_pairs(Split::kTrain)}};
  }

 private:
  static Source source_of(const data::TextColumns& columns, const TaskRequest& request) {
    return {request.is_for_decoder ? Kind::kLastToken : Kind::kFirstToken,
            &data::kTableFormat,
            {columns.text, columns.text_pair, columns.label},
            [&](std::span<const data::DataFile> files, Split split, const data::TakeExample& take) {
              return read_labelled_texts(files, split, columns, take);
            }};
  }
  [[nodiscard]] bool has_pairs(Split split) const { return part(split)->data->most_texts() > 1; }

  data::TextColumns columns_;
};

std::unique_ptr<Task> open(const config::Config& config, const TaskRequest& request) {
  return std::make_unique<TextClasses>(config.data.options.as<Options>(), config, request);
}

}  // namespace

extern TaskKind kind() {
  return {.schema = {.name = "text-classify",
                     .head = models::heads::kTextClass,
                     .reads_text = true,
                     .declare = declare,
                     .read = read,
                     .recipe = kLabelledRecipe,
                     .scores = {{"accuracy"}, {"macro_f1"}, {"loss", config::Score::Better::kLower}}},
          .open = open,
          .format = &data::kTableFormat,
          .flags = {kTextFlag, {"--text-pair", "The second text of a pair to classify"}},
          .usage = "classifies texts. Give it --text, and for a pair --text-pair"};
}

}  // namespace dstrain::tasks::text_classify
