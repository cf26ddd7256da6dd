#pragma once

#include <optional>
#include <string_view>
#include <utility>

#include "base/text_file.h"
#include "base/unicode.h"
#include "data/table/table_reader.h"

/// Reads the documents of a corpus's files, as a stream. Each format is one function that feeds a
/// DocumentSink.
namespace dstrain::data {

class DocumentSink {
 public:
  virtual ~DocumentSink() = default;

  /// Ends the document before it, if there is one.
  virtual void begin_document() = 0;
  /// The next few whole characters of the document.
  virtual void append(std::string_view text) = 0;
  /// Called for each entity, such as &amp;, that is decoded.
  virtual void count_entity() {}
};

/// One file of a corpus: plain text, WikiExtractor's <doc> elements or a table. Everything throws InputError
/// with the file and the place.
class DocumentFile {
 public:
  /// Refuses a file whose name or start shows that it cannot be read. `text` is a table's column.
  DocumentFile(const DataFile& file, Column text);

  void read(DocumentSink& sink);

  // These may be called while it reads. The first two are as TableReader's.
  [[nodiscard]] std::int64_t bytes_read() const;
  [[nodiscard]] Replacements replacements() const;
  /// How many of the bytes on the disk have been read, roughly.
  [[nodiscard]] std::int64_t stored_offset() const;

 private:
  DataFile file_;
  Column column_;
  // It has one of these.
  std::optional<TextFile> text_;
  std::optional<TableReader> table_;
};

/// Makes a document of each row of one table.
class RowDocuments {
 public:
  RowDocuments(Column text, DocumentSink& sink) : column_(std::move(text)), sink_(sink) {}

  /// If the first row lacks the usual column but has only one, that is taken.
  void add(const Row& row);
  /// Begins a document whose text the caller has found, in the column of the likeliest name.
  void begin_document();
  /// Gives the sink a text of any length.
  void append(std::string_view text);

 private:
  Column column_;
  DocumentSink& sink_;
  bool is_first_ = true;
};

/// Decodes XML's entities, which WikiExtractor writes, and has `sink` count them: `&amp;`, `&lt;`, `&gt;`,
/// `&quot;`, `&apos;`, and numbers such as `&#233;`. Any other `&` stays.
std::string decode_entities(std::string_view text, DocumentSink& sink);

/// Whether a file that starts with `head` holds JSON Lines, if perhaps broken ones, and not prose.
bool looks_like_json_lines(std::string_view head);
/// Unlike TableReader, it holds no whole text in memory, so a record may have any length.
void read_json_lines(TextFile& file, const Column& text, DocumentSink& sink);

}  // namespace dstrain::data
