#include "data/text/corpus.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "data/text/documents.h"

namespace dstrain::data {
namespace {

constexpr std::int64_t kMinTokens = 2;

[[noreturn]] void refuse_empty(std::span<const DataFile> files, const CorpusSpec& spec,
                               std::int64_t token_count) {
  if (spec.eval_fraction > 0) {
    throw InputError(
        "data.eval_fraction is {}, which leaves {} of the corpus too little text; change it, or add text to "
        "data.train",
        spec.eval_fraction, spec.split == Split::kTrain ? "the training part" : "the held-out part");
  }
  throw InputError("{}: the corpus is {}: {}{} {} {}; name files that hold text", key_of(spec.split),
                   token_count == 0 ? "empty" : "too short", files.front().path.string(),
                   files.size() == 1 ? "" : fmt::format(" and {} more", format_count(std::ssize(files) - 1)),
                   files.size() == 1 ? "has" : "have", token_count == 0 ? "no text" : "only one token");
}

/// How many bytes are ample for `max_tokens` tokens.
std::int64_t ample_bytes(std::int64_t max_tokens) {
  constexpr std::int64_t kBytesPerToken = 32;
  constexpr std::int64_t kReadAheadBytes = std::int64_t{1} << 20U;
  const bool overflows = max_tokens >= (kNoLimit - kReadAheadBytes) / kBytesPerToken;
  return overflows ? kNoLimit : kReadAheadBytes + (max_tokens * kBytesPerToken);
}

std::string advice_for_missing_corpus(const fs::path& path, Split split) {
  const fs::path name = path.filename();
  const bool official_file =
      name == "wiki.train.tokens" || name == "wiki.valid.tokens" || name == "wiki.test.tokens";
  const fs::path folder = (official_file ? path : path / "").lexically_normal().parent_path();
  const bool official =
      official_file || folder.filename() == "wikitext-2" || folder.filename() == "wikitext-103";
  const std::string edition = official && folder.string().ends_with("103") ? "103" : "2";
  return advise_download("wikitext" + edition, "data/wikitext-" + edition,
                         official ? std::optional(folder) : std::nullopt, split);
}

std::string describe_lack_of_corpus(const fs::path& folder, Split split) {
  return fmt::format(
      "{}: the corpus is empty: the folder {} has no files to read; name a text file or a table, or a "
      "folder of them",
      key_of(split), folder.string());
}

}  // namespace

const DataFormat kCorpusFormat{.is_data = [](const fs::path& /*file*/, Split /*split*/) { return true; },
                               .enters = [](const fs::path& /*folder*/) { return true; },
                               .advice_for_missing = advice_for_missing_corpus,
                               .describe_lack = describe_lack_of_corpus};

Corpus Corpus::open(Split split, std::span<const DataFile> files, const Tokenizer& tokenizer,
                    const Template& separators, const config::Data& options, const CacheRequest& request,
                    std::optional<std::int64_t> max_tokens, const Column& column) {
  const CorpusSpec spec{split,      tokenizer,
                        separators, std::max(max_tokens.value_or(kNoLimit), kMinTokens),
                        column,     options.eval_fraction};
  // This refuses a Wikipedia dump before all its 20 GB are hashed.
  if (!files.empty()) std::ignore = DocumentFile(files.front(), column);

  // A few tokens of a large corpus should not cost a hash of all of it. So the key first covers ample bytes
  // for them, and the whole only if the tokens turn out to lie further apart.
  const std::int64_t ample = spec.eval_fraction > 0 ? kNoLimit : ample_bytes(spec.max_tokens);
  Corpus corpus = open_cached(files, ample, spec, options, request);
  if (corpus.stats_.bytes_read >= ample) corpus = open_cached(files, kNoLimit, spec, options, request);
  if (split == spec.source()) corpus.stats_.replacements.warn(key_of(split), files);
  return corpus;
}

Corpus Corpus::open_cached(std::span<const DataFile> files, std::int64_t max_bytes, const CorpusSpec& spec,
                           const config::Data& options, const CacheRequest& request) {
  std::string settings =
      fmt::format("{} {} {} {} {} {} {:?}", kCorpusVersion, kTableVersion, spec.tokenizer.fingerprint(),
                  fingerprint_of(spec.separators), spec.max_tokens, max_bytes, spec.column.given);
  if (spec.eval_fraction > 0) settings += fmt::format(" {} {}", spec.eval_fraction, key_of(spec.split));
  const auto write = [&](CacheWriter& writer) {
    const std::int64_t token_count = write_corpus(files, spec, writer).token_count;
    if (token_count < kMinTokens) refuse_empty(files, spec, token_count);
  };
  return Corpus(SplitCache({"text", spec.source(), files, settings, max_bytes}, options, request, write));
}

Corpus::Corpus(SplitCache tables)
    : tables_(std::move(tables)), stats_(tables_.read_all<CorpusStats>(kStatsTable).at(0)) {}

std::vector<std::int32_t> Corpus::tokens(std::int64_t first, std::int64_t count) const {
  if (stats_.token_bytes == sizeof(std::int32_t))
    return tables_.read<std::int32_t>(kTokenTable, first, count);
  const std::vector narrow = tables_.read<std::uint16_t>(kTokenTable, first, count);
  return {narrow.begin(), narrow.end()};
}

}  // namespace dstrain::data
