#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/cache/cache.h"
#include "data/framing.h"
#include "data/squad/reader.h"
#include "data/squad/window_options.h"

namespace dstrain::data {

/// One sample, unpadded: the question and part of the context in the tokenizer's template, which for BERT is
/// [CLS] question [SEP] context [SEP].
struct Window {
  std::vector<std::int32_t> ids;
  std::int32_t context_start = 0;
  std::int32_t second_segment = 0;  ///< Token types are 0 before this position, and 1 from it on.
  /// The answer's first and last positions in `ids`. Both are 0, for [CLS], when the window lacks part of the
  /// answer, when there is none, and in evaluation data.
  std::int32_t start_label = 0;
  std::int32_t end_label = 0;
};

/// The best answer within one window. Ranks exchange it as bytes.
struct AnswerSpan {
  std::int32_t start = -1;  ///< Position in the window; -1 if there is none.
  std::int32_t end = -1;    ///< Inclusive.
  float score = 0;          ///< The start logit plus the end logit.
  float null_score = 0;     ///< The same sum at [CLS].
};

/// Consecutive records of another table.
struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;

  template <class Table>
  [[nodiscard]] auto of(const Table& table) const {
    return std::span(table).subspan(first, count);
  }
};

struct QuestionRecord {
  Rows id;              ///< In `text_`.
  Rows context;         ///< In `text_`.
  Rows answers;         ///< In `answers_`.
  Rows tokens;          ///< In `tokens_`, already cut to data.max_query_length.
  Rows context_tokens;  ///< In `tokens_`. Their offsets count from the start of `context`.
  Rows windows;         ///< In `windows_`.
  std::int32_t version_2 = 0;
  /// The position in each window that follows [CLS], the question and [SEP].
  std::int32_t context_start = 0;
};

struct WindowRecord {
  std::int32_t question = 0;
  std::int32_t first_token = 0;  ///< Counted from the start of the context.
  std::int32_t token_count = 0;  ///< Of the context alone.
  std::int32_t start_label = 0;
  std::int32_t end_label = 0;
};

/// SQuAD as windows of tokens. It is held as tables of plain records, which are what its cache stores. A
/// context's tokens are stored once, however many questions and windows use them. Threads may share one.
class SquadDataset {
 public:
  /// Reads `files`, or the synthetic task if there are none. Builds the cache, on all cores, if it
  /// is missing or damaged; an existing one costs a hash of the data and of itself. Any number of processes
  /// may call this at once. Warns of questions that were repaired or left out. Throws InputError.
  static SquadDataset open(Split split, std::span<const DataFile> files, const Tokenizer& tokenizer,
                           const WindowOptions& windows, const config::Data& options,
                           const CacheRequest& request = {}, const SquadColumns& columns = {});

  /// Tokenises `corpus`, cuts it into windows and labels them, with no cache. Throws InputError if a question
  /// leaves no room for its context.
  static SquadDataset of(const SquadCorpus& corpus, const Tokenizer& tokenizer, const WindowOptions& options);

  /// The number of windows, never 0. Those of one question are consecutive.
  [[nodiscard]] std::int64_t size() const { return std::ssize(windows_); }
  [[nodiscard]] std::int64_t question_count() const { return std::ssize(questions_); }
  /// Whether any question is from SQuAD 2.0, where there may be no answer.
  [[nodiscard]] bool is_version_2() const;
  [[nodiscard]] Window window(std::int64_t index) const;
  /// The size of `window(index).ids`, without assembling it.
  [[nodiscard]] std::int32_t token_count(std::int64_t index) const;
  [[nodiscard]] std::string_view question_id(std::int64_t index) const {
    return text_of(question_of(index).id);
  }

  /// A hash of the windows, and in evaluation data of all that they are scored against, whatever files they
  /// came from. It reads them all.
  [[nodiscard]] std::uint64_t fingerprint(Split split) const;
  /// As in SquadCorpus.
  [[nodiscard]] bool recounted_line_ends() const { return recounted_line_ends_; }

  /// Where the windows are kept and whether this call built them.
  [[nodiscard]] const CacheStatus& cache() const { return status_; }

  /// The best answer inside window `index`, given a logit for each of its tokens. NaN logits are never
  /// chosen.
  [[nodiscard]] AnswerSpan best_span(std::int64_t index, std::span<const float> start_logits,
                                     std::span<const float> end_logits) const;
  /// An answer for each question, cut from its context. `spans[i]` is the best span of window i.
  [[nodiscard]] Predictions predictions(std::span<const AnswerSpan> spans) const;
  [[nodiscard]] SquadScore score(const Predictions& predictions) const;

 private:
  SquadDataset(const Tokenizer& tokenizer, const WindowOptions& options)
      : frame_(question_and_context(tokenizer)), max_answer_length_(options.max_answer_length) {}

  void read(const CacheFile& file);
  void write(CacheWriter& writer) const;
  [[nodiscard]] std::string_view text_of(Rows rows) const {
    return {rows.of(text_).data(), rows.of(text_).size()};
  }
  [[nodiscard]] const QuestionRecord& question_of(std::int64_t index) const {
    return questions_[windows_.at(index).question];
  }
  /// The part of its context that window `index` holds.
  [[nodiscard]] std::span<const tokenizer::Token> context_of(std::int64_t index) const;
  [[nodiscard]] std::string_view answer_to(const QuestionRecord& question,
                                           std::span<const AnswerSpan> all_spans) const;

  std::vector<char> text_;
  std::vector<Rows> answers_;   ///< In `text_`.
  std::vector<Rows> warnings_;  ///< In `text_`.
  std::vector<tokenizer::Token> tokens_;
  std::vector<QuestionRecord> questions_;
  std::vector<WindowRecord> windows_;
  bool recounted_line_ends_ = false;
  CacheStatus status_;
  Template frame_;
  std::int64_t max_answer_length_;
};

}  // namespace dstrain::data
