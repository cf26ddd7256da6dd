#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "data/cache/split_cache.h"
#include "data/framing.h"
#include "data/splits/data_file.h"
#include "data/table/column.h"
#include "data/table/replacements.h"

namespace dstrain::data {

/// Every file of a folder and of its subfolders.
extern const DataFormat kCorpusFormat;

/// Part of a cache's key. Raise it whenever any file becomes other tokens, through a reader or a tokenizer.
constexpr int kCorpusVersion = 2;

// The tables of a corpus's cache.
constexpr std::size_t kTokenTable = 0;
constexpr std::size_t kStatsTable = 1;

/// How text becomes a stream of tokens.
struct CorpusSpec {
  Split split;
  const Tokenizer& tokenizer;
  const Template& separators;  ///< What goes before, between and after the documents.
  std::int64_t max_tokens;
  Column column;  ///< With the text, in a table.
  double eval_fraction;

  /// The split that names the files.
  [[nodiscard]] Split source() const { return eval_fraction > 0 ? Split::kTrain : split; }
};

/// What was found while the tokens were made.
struct CorpusStats {
  std::int64_t token_bytes = 0;  ///< 2, or 4 if the vocabulary needs them.
  std::int64_t token_count = 0;
  std::int64_t document_count = 0;
  std::int64_t bytes_read = 0;  ///< The tokens depend on no more than so many inflated bytes.
  Replacements replacements;
  std::int64_t entity_count = 0;  ///< Of those that were decoded.
};

/// Writes the first tokens of `files`, or of the synthetic stories if there are none. This thread reads while
/// all cores tokenise, in memory that depends only on their number. Throws InputError.
CorpusStats write_corpus(std::span<const DataFile> files, const CorpusSpec& spec, CacheWriter& writer);

/// Text as one stream of token ids, read from a cache. Copies are cheap, and threads may share one.
class Corpus {
 public:
  /// Reads `files`, or the synthetic stories if there are none, and keeps the first `max_tokens` tokens.
  /// With data.eval_fraction the files are those of training, of which it keeps the part for `split`.
  /// `separators` go before, between and after the documents. Builds the cache, on all cores, if it is
  /// missing or damaged. Any number of processes may call this at once. Warns of invalid UTF-8. Throws
  /// InputError.
  static Corpus open(Split split, std::span<const DataFile> files, const Tokenizer& tokenizer,
                     const Template& separators, const config::Data& options, const CacheRequest& request,
                     std::optional<std::int64_t> max_tokens, const Column& column = {"text"});

  /// The number of tokens, at least 2.
  [[nodiscard]] std::int64_t size() const { return stats_.token_count; }
  [[nodiscard]] std::int64_t document_count() const { return stats_.document_count; }
  /// Whether the text had entities, such as &amp;, which were decoded.
  [[nodiscard]] bool had_entities() const { return stats_.entity_count > 0; }
  /// A hash of the tokens, whatever files they came from.
  [[nodiscard]] std::uint64_t fingerprint() const { return tables_.info(kTokenTable).hash; }

  /// Tokens [first, first + count), which must exist. Throws InputError if the cache has been damaged since
  /// it was opened.
  [[nodiscard]] std::vector<std::int32_t> tokens(std::int64_t first, std::int64_t count) const;

  /// Where the tokens are kept and whether this call built them.
  [[nodiscard]] const CacheStatus& cache() const { return tables_.status(); }

 private:
  explicit Corpus(SplitCache tables);

  /// Opens the cache whose key covers the first `max_bytes` of `files`.
  static Corpus open_cached(std::span<const DataFile> files, std::int64_t max_bytes, const CorpusSpec& spec,
                            const config::Data& options, const CacheRequest& request);

  SplitCache tables_;
  CorpusStats stats_;
};

}  // namespace dstrain::data
