#pragma once

#include <cstdint>
#include <optional>

#include "base/text_file.h"
#include "data/labelled/example.h"

/// CoNLL: a word on each line, with its tag in a later column, and a blank line after each sentence.
namespace dstrain::data {

/// Whether the extension is one that only such files have, as .conll and .iob2.
bool is_named_conll(const fs::path& path);

enum class Layout : std::uint8_t { kTable, kConll, kUnclear };

/// What a file holds, by its name and its first lines. Plain text, and CoNLL with ragged lines, are unclear.
/// Throws InputError if it is unreadable.
Layout layout_of(const fs::path& path);

/// Streams a file's sentences. Throws InputError with the file and the line.
///
/// Tabs or spaces part the columns. The word is in the first, or after a column that numbers the words, and
/// the tag is in the last, or is CoNLL-U's part of speech. A `Column` that is given names another by its
/// header, or by its number from 1. Comments and -DOCSTART- lines are passed over.
class ConllReader {
 public:
  static constexpr std::size_t kMaxLineBytes = 1U << 16U;
  static constexpr std::size_t kMaxWords = 1'000'000;  ///< In a sentence.

  /// Without `tags`, the sentences have no labels, and the file needs none.
  ConllReader(const fs::path& path, const Column& tokens, const std::optional<Column>& tags);

  /// None at the end.
  std::optional<LabelledExample> next();

  [[nodiscard]] const TextFile& file() const { return file_; }

 private:
  std::optional<std::string> next_line();
  /// Whether the line has another sentence id than the one before, in a file that has such a column.
  bool begins_sentence(const std::vector<std::string>& fields);
  [[nodiscard]] bool is_comment(std::string_view line, std::size_t columns) const;
  void add_word(std::vector<std::string> fields, LabelledExample& sentence) const;

  TextFile file_;
  std::int64_t line_ = 0;
  std::size_t columns_ = 0;
  bool has_tabs_ = false;
  bool numbers_words_ = false;
  std::size_t word_column_ = 0;
  std::optional<std::size_t> tag_column_;
  std::optional<std::size_t> sentence_column_;
  std::string sentence_id_;
  std::optional<std::string> unread_;  ///< The last line, if it is the next sentence's first.
};

}  // namespace dstrain::data
