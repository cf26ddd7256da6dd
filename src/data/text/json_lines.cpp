// Reads JSON Lines: one object to a line, whose text is a document.
//
// The JSON library would hold a whole record in memory. So a scan for quotes and brackets takes the text out,
// and the library parses that a piece at a time, and then the rest of the record.

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/json_file.h"
#include "base/units.h"
#include "data/table/json_record.h"
#include "data/text/documents.h"

namespace dstrain::data {
namespace {

[[noreturn]] void refuse_record(const TextFile& file, std::string_view cause) {
  throw InputError(R"({}: {}; each line must be one JSON object such as {{"text": "..."}})", file.place(),
                   cause);
}

class RecordReader {
 public:
  /// `text_key` is in its quotes.
  RecordReader(TextFile& file, std::string_view text_key, RowDocuments& documents, DocumentSink& sink)
      : file_(file), text_key_(text_key), documents_(documents), sink_(sink) {}

  /// Reads up to the end of the line. Returns the record, unless its text was found and has been passed on.
  std::optional<jinja::Value> read() && {
    if (file_.peek().starts_with('['))
      refuse_record(file_, "this is a JSON list, which `jq -c '.[]'` converts");
    std::string rest;  // The record, with its text left empty.
    std::string last_string;
    for (int depth = 0; !at_line_end();) {
      const char c = file_.peek().front();
      const bool is_text = c == '"' && depth == 1 && key_ == text_key_ && !has_text_;
      take(1, rest);
      if (is_text) read_text();
      if (c == '"') rest += last_string = read_string();
      depth += static_cast<int>(c == '{' || c == '[') - static_cast<int>(c == '}' || c == ']');
      if (depth == 1 && (c == ':' || c == ',')) key_ = c == ':' ? '"' + last_string : "";
      has_entities_ |= key_ == R"("revid")";  // WikiExtractor writes it before a text with entities.
    }
    const jinja::Value record = parse(rest);
    if (record.dict() == nullptr) refuse_record(file_, "not valid JSON: it is not one object");
    return has_text_ ? std::nullopt : std::optional(record);
  }

 private:
  static constexpr std::size_t kPieceBytes = std::size_t{1} << 16U;

  bool at_line_end() { return file_.peek().empty() || file_.peek().front() == '\n'; }

  void take(std::size_t size, std::string& out) {
    if (std::ssize(out) > kMaxJsonBytes) {
      throw InputError("{}: the record has a field or a word larger than the limit of {}; split it",
                       file_.place(), format_bytes(kMaxJsonBytes));
    }
    out += file_.peek().substr(0, size);
    file_.skip(size);
  }

  /// Reads a string as it is spelt, up to its closing quote. Once it has `enough` bytes it also stops at a
  /// space, which no escape or entity spans.
  std::string read_content(std::size_t enough) {
    std::string spelt;
    while (!at_line_end() && file_.peek().front() != '"' && (spelt.size() < enough || spelt.back() != ' ')) {
      const std::string_view text = file_.peek(2);
      const bool is_escape = text.size() > 1 && text[0] == '\\' && text[1] != '\n';
      const std::size_t end = text.find_first_of(spelt.size() < enough ? "\"\\\n" : "\"\\\n ", 1);
      take(is_escape                                       ? 2
           : text.front() == ' ' && spelt.size() >= enough ? 1
                                                           : std::min(end, text.size()),
           spelt);
    }
    return spelt;
  }

  /// The rest of a string, with its closing quote if it has one.
  std::string read_string() {
    std::string spelt = read_content(SIZE_MAX);
    return file_.accept("\"") ? spelt + '"' : spelt;
  }

  void read_text() {
    has_text_ = true;
    documents_.begin_document();
    for (std::string piece; !(piece = read_content(kPieceBytes)).empty() && !at_line_end();) {
      const jinja::Value parsed = parse('"' + piece + '"');
      const std::string_view text = parsed.text()->bytes();
      has_entities_ ? documents_.append(decode_entities(text, sink_)) : documents_.append(text);
    }
  }

  jinja::Value parse(const std::string& json) try {
    return parse_record(json, file_);
  } catch (const InputError& error) {
    refuse_record(file_, error.what());
  }

  TextFile& file_;
  std::string_view text_key_;
  RowDocuments& documents_;
  DocumentSink& sink_;
  std::string key_;  ///< Of the field being read, in its quotes.
  bool has_text_ = false;
  bool has_entities_ = false;
};

/// Whether `text` starts like {"key":
bool opens_record(std::string_view text) {
  for (const char symbol : {'{', '"', ':'}) {
    text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
    if (!text.starts_with(symbol)) return false;
    const std::size_t last = symbol == '"' ? text.find('"', 1) : 0;
    if (last == std::string_view::npos) return false;
    text.remove_prefix(last + 1);
  }
  return true;
}

}  // namespace

bool looks_like_json_lines(std::string_view head) {
  if (!opens_record(head)) return false;
  // Prose may begin by quoting an object, but then the line goes on.
  const std::size_t end = head.find('\n');
  return end == std::string_view::npos || head[head.find_last_not_of(kBlanks, end)] == '}' ||
         opens_record(head.substr(end));
}

void read_json_lines(TextFile& file, const Column& text, DocumentSink& sink) {
  const auto table = std::make_shared<const TableFile>(TableFile{.path = file.path()});
  const std::string text_key = json_quote(text.names().front());
  RowDocuments documents(text, sink);
  for (std::int64_t line = 1; !file.peek().empty();) {
    if (const char c = file.peek().front(); kBlanks.find(c) != std::string_view::npos) {
      line += static_cast<int>(c == '\n');
      file.skip(1);
    } else if (!file.accept(kByteOrderMark)) {  // Files that were joined keep their marks.
      if (const std::optional<jinja::Value> record = RecordReader(file, text_key, documents, sink).read())
        documents.add(Row(table, {.line = line}, *record));
    }
  }
}

}  // namespace dstrain::data
