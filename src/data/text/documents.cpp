#include "data/text/documents.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "data/splits/data_file.h"

namespace dstrain::data {
namespace {

constexpr std::size_t kLongestEntity = std::string_view("&#x10FFFF;").size();

/// The character of the entity `&name;`.
std::optional<CodePoint> character_named(std::string_view name) {
  constexpr std::pair<std::string_view, char> kNames[] = {
      {"amp", '&'}, {"lt", '<'}, {"gt", '>'}, {"quot", '"'}, {"apos", '\''}};
  for (const auto& [known, character] : kNames) {
    if (name == known) return character;
  }
  if (!name.starts_with('#')) return std::nullopt;
  const bool is_hexadecimal = name.starts_with("#x") || name.starts_with("#X");
  CodePoint c = 0;
  const char* const end = name.data() + name.size();
  const bool is_number =
      std::from_chars(name.data() + (is_hexadecimal ? 2 : 1), end, c, is_hexadecimal ? 16 : 10).ptr == end;
  return is_number && c > 0 && utf8proc_codepoint_valid(c) ? std::optional(c) : std::nullopt;
}

constexpr std::size_t kHeadBytes = std::size_t{1} << 15U;
constexpr std::string_view kOpeningTag = "<doc id=";

void read_plain(TextFile& file, DocumentSink& sink) {
  sink.begin_document();
  for (std::string_view text = file.peek(); !text.empty(); text = file.peek()) {
    sink.append(text);
    file.skip(text.size());
  }
}

/// Moves past the next `end`, and calls `take` with the text before it, in pieces that cut no entity.
template <class Take>
void read_through(TextFile& file, std::string_view end, const Take& take) {
  while (!file.accept(end)) {
    const std::string_view text = file.peek(kLongestEntity);
    if (text.empty()) {
      throw InputError(
          "{}: the file ends inside a <doc> element, so it is truncated; run WikiExtractor again",
          file.place());
    }
    std::string_view piece = text.substr(0, text.find(end.front(), 1));
    piece = piece.substr(0, piece.find('&', std::max(piece.size(), kLongestEntity + 1) - kLongestEntity));
    take(piece);
    file.skip(piece.size());
  }
}

void read_elements(TextFile& file, DocumentSink& sink) {
  for (file.skip_all(kBlanks); !file.peek().empty(); file.skip_all(kBlanks)) {
    if (!file.accept(kOpeningTag)) {
      throw InputError(
          "{}: there is text outside the <doc> elements of WikiExtractor's output; remove it, or "
          "put it in a file of its own",
          file.place());
    }
    read_through(file, ">", [](std::string_view /*attributes*/) {});
    file.accept("\n");
    sink.begin_document();
    read_through(file, "</doc>", [&](std::string_view text) { sink.append(decode_entities(text, sink)); });
  }
}

void refuse_mediawiki_dump(TextFile& file) {
  const std::string_view head = file.peek(kHeadBytes);
  const bool xml = head.starts_with("<?xml") || head.starts_with("<mediawiki");
  if (!xml || head.find("<mediawiki xmlns") == std::string_view::npos) return;
  throw InputError(
      "{0} is a raw MediaWiki dump, with its markup; turn it into text with `wikiextractor {0} "
      "-o FOLDER` and name that folder",
      shell_quote(file.path().string()));
}

TextFile open_text(const fs::path& path) {
  TextFile file(path);
  // A tar archive or an uncompressed table of long documents is mostly valid text, so it takes a signature to
  // tell.
  constexpr std::string_view kTarSignature{"\0ustar", 6};
  constexpr std::size_t kTarSignatureOffset = 256;
  const std::string_view head = file.peek(kTarSignatureOffset + kTarSignature.size());
  if (head.starts_with({"ARROW1\0", 7}))
    throw InputError("{} is an Arrow table; export it as Parquet", path.string());
  if (head.substr(std::min(head.size(), kTarSignatureOffset)).starts_with(kTarSignature))
    throw InputError("{} is a tar archive; unpack it with `tar xf` and name the folder", path.string());
  refuse_mediawiki_dump(file);
  return file;
}

void read_text(TextFile& file, const Column& column, DocumentSink& sink) {
  std::string_view head = file.peek(kHeadBytes);
  const bool whole = head.size() < kHeadBytes;
  head.remove_prefix(std::min(head.find_first_not_of(kBlanks), head.size()));
  if (head.starts_with(kOpeningTag)) return read_elements(file, sink);
  if (is_named_json(file.path()) || looks_like_json_lines(std::string(head) + (whole ? "\n" : ""))) {
    return read_json_lines(file, column, sink);
  }
  read_plain(file, sink);
}

}  // namespace

std::string decode_entities(std::string_view text, DocumentSink& sink) {
  std::string decoded;
  for (std::size_t at = 0; (at = text.find('&')) != std::string_view::npos;) {
    decoded += text.substr(0, at);
    text.remove_prefix(at);
    const std::size_t end = text.substr(0, kLongestEntity).find(';');
    const auto character =
        end != std::string_view::npos ? character_named(text.substr(1, end - 1)) : std::nullopt;
    if (character) sink.count_entity();
    append_code_point(decoded, character.value_or('&'));
    text.remove_prefix(character ? end + 1 : 1);
  }
  return decoded.append(text);
}

void RowDocuments::add(const Row& row) {
  if (column_.given.empty() && !row.has(column_)) {
    if (row.has({"messages"}) || row.has({"completion"})) {
      throw InputError(R"({}: there is no column "text", only {}; to train on chats, set model.task to chat)",
                       row.describe_place(), list_columns(row.cells()));
    }
    if (is_first_ && row.cells().size() == 1) column_.given = row.cells().front().first.text()->bytes();
  }
  const std::string text = row.text(column_);
  begin_document();
  append(text);
}

void RowDocuments::begin_document() {
  is_first_ = false;
  sink_.begin_document();
}

void RowDocuments::append(std::string_view text) {
  constexpr std::size_t kMostBytes = std::size_t{1} << 16U;
  for (std::size_t size = 0; !text.empty(); text.remove_prefix(size)) {
    size = text.size() > kMostBytes ? previous_code_point(text, kMostBytes) : text.size();
    sink_.append(text.substr(0, size));
  }
}

DocumentFile::DocumentFile(const DataFile& file, Column text) : file_(file), column_(std::move(text)) {
  refuse_unread_table(file.path);
  if (!is_parquet(file.path) && (is_named_json(file.path) || !is_named_table(file.path)))
    text_ = open_text(file.path);
  // A JSON list is a table like any other.
  if (text_ && is_named_json(file.path) && trimmed(text_->peek()).starts_with('[')) text_.reset();
  if (!text_) table_.emplace(std::vector{file}, std::vector{column_});
}

void DocumentFile::read(DocumentSink& sink) {
  if (text_) return read_text(*text_, column_, sink);
  RowDocuments documents(column_, sink);
  while (const std::optional<Row> row = table_.value().next()) documents.add(*row);
}

std::int64_t DocumentFile::bytes_read() const {
  return text_ ? text_->input().offset() : table_.value().bytes_read();
}

Replacements DocumentFile::replacements() const {
  return text_ ? Replacements{.count = text_->replacement_count(),
                              .first_line = text_->first_replacement_line()}
               : table_.value().replacements();
}

std::int64_t DocumentFile::stored_offset() const {
  return text_ ? text_->input().stored_offset()
               : static_cast<std::int64_t>(table_.value().progress() * static_cast<double>(file_.size));
}

}  // namespace dstrain::data
