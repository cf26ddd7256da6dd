// Chats: predicting what the assistant says, and answering a message.

#include <map>
#include <set>

#include "base/units.h"
#include "data/chat/dataset.h"
#include "data/splits/hold_out.h"
#include "data/splits/splits.h"
#include "data/squad/synthetic.h"
#include "tasks/chat/keys.h"
#include "tasks/generation.h"
#include "tasks/token_losses.h"

namespace dstrain::tasks::chat {
namespace {

/// For the synthetic data's own tokenizer.
constexpr const char* kPlainTemplate =
    "{% for message in messages %}{{ message.role + ': ' + message.content + eos_token }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}";

class Chats final : public Task {
 public:
  Chats(const config::Config& config, const TaskRequest& request)
      : tokenizer_(request.tokenizer ? tokenizer::Tokenizer::load(*request.tokenizer)
                                     : data::byte_tokenizer()),
        options_(config.data.options.as<data::ChatOptions>()),
        template_(tokenizer_, options_, request.tokenizer ? "" : kPlainTemplate),
        seed_(config.train.seed) {
    std::optional<data::ChatDataset> all;
    for (const Split split : {Split::kTrain, Split::kEval}) {
      if (split == Split::kTrain ? !request.with_training_data : !data::has_evaluation(config.data)) continue;
      const data::ChatSpec spec{source_of(split, config.data), tokenizer_, template_, options_,
                                data::examples_to_read(config.data)};
      if (!all || spec.split == split)
        all.emplace(list_files(spec.split, data::kTableFormat, config), spec, config.data, request.cache);
      datasets_.emplace(split, all->part(split, config.data));
    }
  }

  [[nodiscard]] std::int64_t vocabulary_size() const override { return tokenizer_.vocabulary_size(); }
  [[nodiscard]] const tokenizer::Tokenizer* tokenizer() const override { return &tokenizer_; }
  [[nodiscard]] Batching batching() const override {
    return {.length = options_.max_length, .ragged = true, .labelled_share = 1, .counts_labels = true};
  }
  [[nodiscard]] std::uint64_t fingerprint(Split split) const override {
    return datasets_.contains(split) ? datasets_.at(split).fingerprint() : 0;
  }

  [[nodiscard]] std::vector<std::string> describe() const override {
    std::vector<std::string> lines;
    for (const auto& [split, dataset] : datasets_) {
      std::int64_t tokens = 0;
      std::int64_t labels = 0;
      std::int64_t cut = 0;
      for (const data::ChatSample& sample : dataset.samples()) {
        tokens += sample.token_count;
        labels += sample.label_count;
        cut += sample.is_cut;
      }
      lines.push_back(fmt::format("{}: chats {}, tokens {}, with loss {}, chats cut to {} tokens {}{}",
                                  title_of(split), format_count(sample_count(split)), format_count(tokens),
                                  format_count(labels), options_.max_length, format_count(cut),
                                  describe_cache(dataset.cache())));
    }
    if (template_.reads_date()) {
      lines.push_back(fmt::format("the chat template takes {:04}-{:02}-{:02} for today (data.chat_date)",
                                  static_cast<int>(options_.date.year()),
                                  static_cast<unsigned>(options_.date.month()),
                                  static_cast<unsigned>(options_.date.day())));
    }
    return lines;
  }

  [[nodiscard]] std::int64_t sample_count(Split split) const override {
    return datasets_.contains(split) ? std::ssize(datasets_.at(split).samples()) : 0;
  }
  [[nodiscard]] std::int32_t token_count(Split split, std::int64_t index) const override {
    return datasets_.at(split).samples()[index].token_count;
  }
  [[nodiscard]] std::int64_t label_count(std::int64_t index) const override {
    return datasets_.at(Split::kTrain).samples()[index].label_count;
  }
  [[nodiscard]] std::string sample_name(std::int64_t index) const override {
    return datasets_.at(Split::kTrain).place_of(index);
  }

  [[nodiscard]] std::int64_t input_size(const params::BatchShape& shape) const override {
    return ops::PackedBatch::buffer_size(shape);
  }

  void write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const override {
    std::vector<TokenExample> examples;
    for (const Sample& sample : batch.samples) {
      const data::TokenizedChat chat = datasets_.at(batch.split).read(sample.index);
      TokenExample& example = examples.emplace_back(TokenExample{chat.ids});
      for (std::size_t next = 1; next < chat.ids.size(); ++next)
        example.targets.push_back(chat.has_loss[next] ? chat.ids[next] : -1);
    }
    write_examples(batch, examples, buffer);
  }

  [[nodiscard]] std::string reduce(const MicroBatch& batch, const at::Tensor& output) const override {
    std::int64_t labels = 0;
    for (const Sample& sample : batch.samples)
      labels += datasets_.at(batch.split).samples()[sample.index].label_count;
    return reduce_losses(output, labels);
  }
  [[nodiscard]] Evaluation score(std::string_view records,
                                 const std::optional<fs::path>& /*folder*/) const override {
    return score_losses(records);
  }

  [[nodiscard]] Prediction predict(const Query& query, Predictor& model) const override {
    data::Chat chat;
    if (query.flags.contains("--system")) chat.add("system", query.text("--system"));
    chat.add("user", query.text("--text"));
    return answer(prompt_of(chat), /*row=*/0, query, model);
  }

  [[nodiscard]] InputFormat input_format() const override {
    InputFormat format{.is_batched = false};
    for (const data::Column& column : {options_.columns.prompt, options_.columns.messages})
      format.columns.push_back({column.key, column.given, /*required=*/false, InputColumn::Content::kAny});
    return format;
  }

  [[nodiscard]] std::vector<Prediction> predict_rows(std::span<const InputRow> rows, const Query& query,
                                                     Predictor& model) const override {
    return {answer(prompt_of(rows.front(), query), rows.front().number, query, model)};
  }

  [[nodiscard]] std::vector<std::int32_t> markup_tokens() const override {
    std::set<std::int32_t> special;
    const data::TokenizedChat first = datasets_.at(Split::kTrain).read(0);
    for (const std::int32_t id : first.ids) {
      if (tokenizer_.is_special(id)) special.insert(id);
    }
    return {special.begin(), special.end()};
  }

  [[nodiscard]] std::vector<std::pair<std::string, std::string>> model_files() const override {
    if (!template_.foreign_source()) return {};
    return {{data::ChatTemplate::kFileName, *template_.foreign_source()}};
  }

  [[nodiscard]] std::optional<std::int32_t> stop_token() const override {
    const tokenizer::Ids ending = tokenizer_.ids_of(data::end_of_turn(template_, tokenizer_));
    return !ending.empty() && tokenizer_.is_special(ending.back()) ? std::optional(ending.back())
                                                                   : std::nullopt;
  }

 private:
  [[nodiscard]] tokenizer::Ids prompt_of(const data::Chat& chat) const {
    tokenizer::Ids prompt =
        tokenizer_.ids_of(template_.render(chat, chat.messages.size(), /*prompts=*/true).bytes());
    if (prompt.empty()) throw InputError("the chat template makes an empty text of the messages");
    return prompt;
  }
  [[nodiscard]] tokenizer::Ids prompt_of(const InputRow& row, const Query& query) const try {
    const std::string system = query.flags.contains("--system") ? query.text("--system") : "";
    return prompt_of(data::chat_to_answer(row.cells, options_.columns, system));
  } catch (const InputError& error) {
    throw InputError("{}: {}", row.place, error.what());
  }
  [[nodiscard]] Prediction answer(const tokenizer::Ids& prompt, std::int64_t row, const Query& query,
                                  Predictor& model) const;

  tokenizer::Tokenizer tokenizer_;
  data::ChatOptions options_;
  data::ChatTemplate template_;
  std::uint64_t seed_;
  std::map<Split, data::ChatDataset> datasets_;
};

// The end of a turn is looked for as text, since it may be several ordinary tokens.
Prediction Chats::answer(const tokenizer::Ids& prompt, std::int64_t row, const Query& query,
                         Predictor& model) const {
  const std::string ending = data::end_of_turn(template_, tokenizer_);
  tokenizer::Ids said;
  std::string text;
  const auto ends_at = [&](std::int32_t id) {
    said.push_back(id);
    const std::string longer = tokenizer_.decode(said);
    const std::size_t end = ending.empty() ? std::string::npos : longer.find(ending);
    if (end == std::string::npos && id == tokenizer_.id_of(tokenizer::Role::kEos)) return true;
    text = longer.substr(0, end);
    return end != std::string::npos;
  };
  const Continuation more = generate(
      prompt, {.seed = seed_, .row = row, .usual_count = 256, .ends_at = ends_at}, query, *this, model);
  return more.with_text(text);
}

std::unique_ptr<Task> open(const config::Config& config, const TaskRequest& request) {
  return std::make_unique<Chats>(config, request);
}

}  // namespace

extern TaskKind kind() {
  return {.schema = schema(),
          .open = open,
          .format = &data::kTableFormat,
          .flags = {kTextFlag,
                    {.name = "--system", .help = "The system message of a chat", .is_setting = true},
                    kMaxNewTokensFlag,
                    kTemperatureFlag,
                    kTopPFlag,
                    kSeedFlag},
          .usage = "chats. Give it the user's message as --text"};
}

}  // namespace dstrain::tasks::chat
