#include "data/squad_dataset.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/log.h"
#include "data/squad_tables.h"
#include "data/synthetic.h"

namespace dstrain::data {
namespace {

/// Covers all that the tables depend on, and neither the paths nor the times of the files.
std::uint64_t cache_key(std::span<const SquadFile> files, Split split, const WordPiece& tokenizer,
                        const config::Data& options) {
  std::uint64_t key = hash_text(fmt::format("{} {} {} {} {} {} {}", kSquadTablesVersion, key_of(split),
                                            tokenizer.fingerprint(), options.max_length, options.doc_stride,
                                            options.max_query_length, options.max_examples.value_or(-1)));
  for (const SquadFile& file : files) key = hash_text(file.bytes, key);
  return key;
}

CachedTables open_tables(Split split, const WordPiece& tokenizer, const config::Data& options,
                         const CacheRequest& request) {
  const std::vector<std::string>& sources = split == Split::kTrain ? options.train : options.eval;
  if (is_synthetic(sources)) {
    CachedTables tables =
        build_squad_tables(synthetic_squad(split, options.max_examples), tokenizer, options);
    tables.status = {.built = true, .key = cache_key({}, split, tokenizer, options)};
    return tables;
  }
  // The bytes that are hashed are the bytes that are parsed, even if a file is being replaced meanwhile.
  std::vector<SquadFile> files = read_squad_files(sources, split);
  const std::uint64_t key = cache_key(files, split, tokenizer, options);
  return open_cache(split == Split::kTrain ? "squad-train" : "squad-eval", key, options, request, [&] {
    return build_squad_tables(parse_squad(std::move(files), split, options.max_examples), tokenizer, options);
  });
}

}  // namespace

SquadDataset SquadDataset::open(Split split, const WordPiece& tokenizer, const config::Data& options,
                                const CacheRequest& request) {
  SquadDataset dataset(open_tables(split, tokenizer, options, request), tokenizer, options);
  for (const Rows warning : dataset.tables_->warnings) log::warn("{}", dataset.tables_->string(warning));
  return dataset;
}

SquadDataset SquadDataset::of(const SquadCorpus& corpus, const WordPiece& tokenizer,
                              const config::Data& options) {
  return {build_squad_tables(corpus, tokenizer, options), tokenizer, options};
}

SquadDataset::SquadDataset(CachedTables cached, const WordPiece& tokenizer, const config::Data& options)
    : cached_(std::move(cached)),
      tables_(std::make_shared<const SquadTables>(cached_)),
      cls_id_(tokenizer.cls_id()),
      sep_id_(tokenizer.sep_id()),
      max_answer_length_(options.max_answer_length) {}

std::int64_t SquadDataset::size() const { return std::ssize(tables_->windows); }

std::int64_t SquadDataset::question_count() const { return std::ssize(tables_->questions); }

bool SquadDataset::is_version_2() const {
  return std::ranges::any_of(tables_->questions,
                             [](const QuestionRecord& one) { return one.version_2 != 0; });
}

const CacheStatus& SquadDataset::cache() const { return cached_.status; }

Window SquadDataset::window(std::int64_t index) const {
  const WindowRecord& record = tables_->window(index);
  const QuestionRecord& question = tables_->questions[record.question];
  Window result{.context_start = question.context_start(),
                .start_label = record.start_label,
                .end_label = record.end_label};
  result.ids.reserve(token_count(index));
  result.ids.push_back(cls_id_);
  for (const auto part : {question.tokens.of(tables_->tokens), tables_->context_tokens(record)}) {
    for (const Token& token : part) result.ids.push_back(token.id);
    result.ids.push_back(sep_id_);
  }
  return result;
}

std::int32_t SquadDataset::token_count(std::int64_t index) const {
  const WindowRecord& record = tables_->window(index);
  return tables_->questions[record.question].context_start() + record.token_count + 1;
}

std::string_view SquadDataset::question_id(std::int64_t index) const {
  return tables_->string(tables_->questions[tables_->window(index).question].id);
}

SquadScore SquadDataset::score(const Predictions& predictions) const {
  std::vector<Reference> references;
  for (const QuestionRecord& question : tables_->questions) {
    Reference& reference = references.emplace_back();
    reference.id = tables_->string(question.id);
    reference.version_2 = question.version_2 != 0;
    for (const Rows answer : question.answers.of(tables_->answers)) {
      reference.answers.emplace_back(tables_->string(answer));
    }
  }
  return score_predictions(references, predictions);
}

}  // namespace dstrain::data
