#include "tasks/squad/answer.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "comm/tensors.h"
#include "data/squad/given_questions.h"

namespace dstrain::tasks::squad {
namespace {

std::string context_of(const Query& query) {
  constexpr std::int64_t kMaxBytes = 1 << 20;
  if (!query.flags.contains("--context-file")) return query.text("--context");
  if (query.flags.contains("--context"))
    throw InputError("--context excludes --context-file. Give one of them");
  return read_text_file(query.flags.at("--context-file"), kMaxBytes);
}

data::SquadDataset windows_of(const data::Tokenizer& tokenizer, const data::WindowOptions& options,
                              const std::string& question, const std::string& context) {
  if (tokenizer.encode(context).empty()) throw InputError("the context is empty, so it holds no answer");
  return data::SquadDataset::of({.contexts = {context}, .questions = {{.text = question}}}, tokenizer,
                                options);
}

/// The logits of every window of each of `questions`, as [start and end, tokens].
std::vector<std::vector<at::Tensor>> logits_of(std::span<const data::SquadDataset> questions,
                                               const Query& query, Predictor& model, const Task& task) {
  std::vector<std::vector<at::Tensor>> logits(questions.size());
  std::vector<std::pair<std::size_t, data::Window>> batch;
  const auto run_batch = [&] {
    std::vector<ops::PackedBatch::Sequence> sequences(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i)
      sequences[i] = {
          .tokens = batch[i].second.ids, .second_segment = batch[i].second.second_segment, .sample = 0};
    const at::Tensor rows = run_sequences(model, task.batching(), sequences);
    std::int64_t row = 0;
    for (const auto& [question, window] : batch) {
      logits[question].push_back(rows.narrow(1, row, std::ssize(window.ids)).contiguous());
      row += std::ssize(window.ids);
    }
    batch.clear();
  };
  for (std::size_t question = 0; question < questions.size(); ++question) {
    for (std::int64_t index = 0; index < questions[question].size(); ++index) {
      if (std::ssize(batch) == query.batch_size) run_batch();
      batch.emplace_back(question, questions[question].window(index));
    }
  }
  run_batch();
  return logits;
}

data::AnswerSpan best_span(const data::SquadDataset& windows, std::int64_t index, const at::Tensor& logits) {
  const std::span<const float> both(data_of<float>(logits), logits.numel());
  return windows.best_span(index, both.first(logits.size(1)), both.last(logits.size(1)));
}

/// It changes `logits`.
Prediction choose_answer(const data::SquadDataset& windows, const std::vector<at::Tensor>& logits,
                         const Query& query) {
  std::vector<data::AnswerSpan> spans(logits.size());
  for (std::int64_t index = 0; index < windows.size(); ++index)
    spans[index] = best_span(windows, index, logits[index]);
  // One softmax over all the windows for the start, and one for the end, so that windows can be compared.
  const auto normaliser = at::cat(logits, 1).to(at::kDouble).logsumexp(1).sum().item<double>();
  const float null_score = std::ranges::min(spans, {}, &data::AnswerSpan::null_score).null_score;
  const double no_answer = std::exp(null_score - normaliser);

  std::vector<Candidate> found;
  while (std::ssize(found) < query.top) {
    const auto best = std::ranges::max_element(
        spans, {}, [](const data::AnswerSpan& span) { return span.start < 0 ? -INFINITY : span.score; });
    if (best->start < 0) break;
    found.push_back({windows.predictions(spans).begin()->second, std::exp(best->score - normaliser)});
    const std::int64_t index = best - spans.begin();
    data_of<float>(logits[index])[best->start] = NAN;  // Which is never chosen.
    *best = best_span(windows, index, logits[index]);
  }
  const auto saved = query.saved.find(kMayAbstain);
  const bool may_abstain = saved != query.saved.end() && saved->second == models::HubConfig::Value(true);
  const bool abstains = found.empty() || (may_abstain && no_answer > found.front().probability);
  const std::string text = abstains ? "" : found.front().text;
  std::ranges::stable_sort(found, std::greater(), &Candidate::probability);
  return {text,
          {found},
          {{"answer", text}, {"no_answer_probability", no_answer}, {"candidates", json_of(found)}}};
}

bool read_questions(const fs::path& input, const data::SquadColumns& columns, const RowVisitor& visit) {
  constexpr std::size_t kHeadBytes = 1 << 16;
  if (!fs::is_regular_file(input) || data::extension_of(input) != ".json" ||
      data::has_question_rows({input, InputFile(input).read(kHeadBytes)}, columns))
    return false;
  data::GivenQuestions given;
  data::read_articles({input, read_file(input, data::kMaxLoadedBytes)}, std::nullopt, given);
  for (const data::GivenQuestion& question : given.questions) {
    visit({.place = question.place,
           .id = question.id.empty() ? nlohmann::ordered_json() : nlohmann::ordered_json(question.id),
           .fields = {{"question", question.text}, {"context", given.contexts[question.context]}}});
  }
  return true;
}

}  // namespace

Prediction answer(const Query& query, Predictor& model, const Task& task,
                  const data::WindowOptions& options) {
  const std::string question = query.text("--question");
  const std::string context = context_of(query);
  const std::int64_t question_tokens = std::ssize(task.tokenizer()->encode(question));
  if (question_tokens == 0) throw InputError("--question is empty");
  const data::SquadDataset windows = windows_of(*task.tokenizer(), options, question, context);
  if (question_tokens > options.max_query_length) {
    log::warn("the question has {} tokens, of which the first {} are read (data.max_query_length)",
              question_tokens, options.max_query_length);
  }
  Prediction prediction = choose_answer(windows, logits_of({&windows, 1}, query, model, task).front(), query);
  if (prediction.candidates.front().empty()) {
    log::warn("the model points at no part of the context");
  } else if (prediction.text.empty()) {
    log::info("the model finds no answer in the context");
  }
  return prediction;
}

InputFormat question_format(const data::SquadColumns& columns) {
  return {.columns = {{"question", columns.question.given}, {"context", columns.context.given}},
          .read_own = [columns](const fs::path& input, const RowVisitor& visit) {
            return read_questions(input, columns, visit);
          }};
}

std::vector<Prediction> answer_rows(std::span<const InputRow> rows, const Query& query, Predictor& model,
                                    const Task& task, const data::WindowOptions& options) {
  std::vector<data::SquadDataset> questions;
  std::vector<bool> are_truncated;
  for (const InputRow& row : rows) {
    const std::string question = row.text("question");
    const std::int64_t question_tokens = std::ssize(task.tokenizer()->encode(question));
    are_truncated.push_back(question_tokens > options.max_query_length);
    try {
      if (question_tokens == 0) throw InputError("the question is empty");
      questions.push_back(windows_of(*task.tokenizer(), options, question, row.text("context")));
    } catch (const InputError& error) {
      throw InputError("{}: {}", row.place, error.what());
    }
  }
  const std::vector<std::vector<at::Tensor>> logits = logits_of(questions, query, model, task);
  std::vector<Prediction> predictions;
  for (std::size_t i = 0; i < rows.size(); ++i)
    predictions.emplace_back(choose_answer(questions[i], logits[i], query)).is_truncated = are_truncated[i];
  return predictions;
}

}  // namespace dstrain::tasks::squad
