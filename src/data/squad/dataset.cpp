#include "data/squad/dataset.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/hash.h"
#include "base/log.h"
#include "data/squad/given_questions.h"
#include "data/table/table_reader.h"

namespace dstrain::data {
namespace {

/// Part of a cache's key. Raise it whenever any file gives other records, through the reader or a tokenizer.
constexpr int kSquadTablesVersion = 2;

/// Hashes all that the tables depend on, and neither the paths nor the times of the files.
std::uint64_t cache_key(std::span<const SquadFile> files, Split split, const Tokenizer& tokenizer,
                        const WindowOptions& windows, const SquadColumns& columns,
                        const config::Data& options) {
  std::uint64_t key = hash_text(
      fmt::format("{} {} {} {} {} {} {} {}", kSquadTablesVersion, key_of(split), tokenizer.fingerprint(),
                  fingerprint_of(question_and_context(tokenizer)), windows.max_length, windows.doc_stride,
                  windows.max_query_length, options.max_examples.value_or(-1)));
  if (options.eval_fraction > 0) key = hash_text(fmt::to_string(options.eval_fraction), key);
  for (const SquadFile& file : files) {
    key = hash_text(file.bytes, key);
    if (!has_question_rows(file, columns)) continue;
    key = hash_text(fmt::format("{} {} {:?} {:?} {:?}", kTableVersion, extension_of(file.path),
                                columns.question.given, columns.context.given, columns.answers.given),
                    key);
  }
  return key;
}

}  // namespace

SquadDataset SquadDataset::open(Split split, std::span<const DataFile> files, const Tokenizer& tokenizer,
                                const WindowOptions& windows, const config::Data& options,
                                const CacheRequest& request, const SquadColumns& columns) {
  if (files.empty()) return of(parse_squad({}, split, options), tokenizer, windows);
  // The bytes of SQuAD's JSON that are hashed are those that are parsed, even if it is being replaced
  // meanwhile.
  std::vector<SquadFile> contents = read_squad_files(files);
  std::optional<SquadDataset> dataset;
  const auto build = [&]() -> SquadDataset& {
    if (!dataset) dataset = of(parse_squad(std::move(contents), split, options, columns), tokenizer, windows);
    return *dataset;
  };
  const auto load = [&](const CacheFile& file) {
    SquadDataset cached(tokenizer, windows);
    cached.read(file);
    dataset = std::move(cached);
  };
  const CacheStatus status = open_cache(
      split == Split::kTrain ? "squad-train" : "squad-eval",
      cache_key(contents, split, tokenizer, windows, columns, options), options, request,
      [&](CacheWriter& writer) { build().write(writer); }, load);
  build().status_ = status;
  for (const Rows warning : dataset->warnings_) log::warn("{}", dataset->text_of(warning));
  return *std::move(dataset);
}

void SquadDataset::read(const CacheFile& file) {
  file.read_tables(text_, answers_, warnings_, tokens_, questions_, windows_);
  recounted_line_ends_ = file.read<char>(6, 0, 1).front() != 0;
}

void SquadDataset::write(CacheWriter& writer) const {
  writer.write_tables(text_, answers_, warnings_, tokens_, questions_, windows_,
                      std::array{recounted_line_ends_});
}

bool SquadDataset::is_version_2() const {
  return std::ranges::any_of(questions_, [](const QuestionRecord& one) { return one.version_2 != 0; });
}

std::uint64_t SquadDataset::fingerprint(Split split) const {
  std::uint64_t hash = 0;
  for (std::int64_t index = 0; index < size(); ++index) {
    Window sample = window(index);
    sample.ids.insert(sample.ids.end(), {sample.second_segment, sample.start_label, sample.end_label});
    hash = hash_bytes(std::as_bytes(std::span(sample.ids)), hash);
  }
  if (split == Split::kTrain) return hash;
  for (const QuestionRecord& question : questions_) {
    for (const Rows text : {question.id, question.context}) hash = hash_text(text_of(text), hash);
    for (const Rows answer : question.answers.of(answers_)) hash = hash_text(text_of(answer), hash);
    hash = hash_text(question.version_2 != 0 ? "2.0" : "1.1", hash);
  }
  return hash;
}

Window SquadDataset::window(std::int64_t index) const {
  const WindowRecord& record = windows_.at(index);
  const QuestionRecord& question = questions_[record.question];
  Window result{.context_start = question.context_start,
                .second_segment = frame_.has_second_type ? question.context_start - frame_.second_type_lead
                                                         : token_count(index),
                .start_label = record.start_label,
                .end_label = record.end_label};
  std::vector<std::int32_t>& ids = result.ids;
  ids.reserve(token_count(index));
  ids.insert(ids.end(), frame_.before.begin(), frame_.before.end());
  for (const tokenizer::Token& token : question.tokens.of(tokens_)) ids.push_back(token.id);
  ids.insert(ids.end(), frame_.between.begin(), frame_.between.end());
  for (const tokenizer::Token& token : context_of(index)) ids.push_back(token.id);
  ids.insert(ids.end(), frame_.after.begin(), frame_.after.end());
  return result;
}

std::int32_t SquadDataset::token_count(std::int64_t index) const {
  return question_of(index).context_start + windows_[index].token_count +
         static_cast<std::int32_t>(frame_.after.size());
}

std::span<const tokenizer::Token> SquadDataset::context_of(std::int64_t index) const {
  return question_of(index).context_tokens.of(tokens_).subspan(windows_[index].first_token,
                                                               windows_[index].token_count);
}

SquadScore SquadDataset::score(const Predictions& predictions) const {
  std::vector<Reference> references;
  for (const QuestionRecord& question : questions_) {
    Reference& reference = references.emplace_back();
    reference.id = text_of(question.id);
    reference.version_2 = question.version_2 != 0;
    for (const Rows answer : question.answers.of(answers_)) {
      reference.answers.emplace_back(text_of(answer));
    }
  }
  return score_predictions(references, predictions);
}

}  // namespace dstrain::data
