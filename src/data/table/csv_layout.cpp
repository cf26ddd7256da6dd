#include "data/table/csv_layout.h"

#include <algorithm>
#include <optional>

#include "base/text.h"

namespace dstrain::data {
namespace {

/// The header is looked for in so many rows.
constexpr std::size_t kHeadRows = 50;

/// A row near the top of a file that is not empty.
struct HeadRow {
  CsvRecord record;
  std::size_t offset = 0;
  std::size_t filled = 0;
  bool follows_gap = false;  ///< Whether an empty row is above it.
};

struct Header {
  char separator = 0;
  HeadRow row;
  bool has_title = false;
  std::size_t matches = 0;  ///< Of the wanted columns.
};

std::vector<HeadRow> head_rows(std::string_view head, std::size_t offset, bool is_whole, Dialect dialect) {
  std::vector<HeadRow> rows;
  for (bool follows_gap = false; offset < head.size() && rows.size() < kHeadRows;) {
    CsvRecord record = split_record(head.substr(offset), is_whole, dialect);
    if (record.flaw != CsvRecord::Flaw::kNone)
      record = split_record(head.substr(offset), is_whole, {dialect.separator, dialect.skips_spaces, false});
    const std::size_t size = record.size;
    const std::size_t filled = record.filled_count();
    if (filled > 0) rows.push_back({std::move(record), offset, filled, follows_gap});
    follows_gap = filled == 0;
    offset += size;
  }
  return rows;
}

/// A cell of the data may happen to be a column's name, so one such cell counts only below what looks like a
/// title.
void prefer_named_header(std::optional<Header>& best, char separator, std::span<const HeadRow> rows,
                         std::span<const Column> wanted) {
  std::size_t most_filled_above = 0;
  for (const HeadRow& row : rows) {
    const std::size_t matches = std::ranges::count_if(wanted, [&](const Column& column) {
      return std::ranges::any_of(row.record.fields,
                                 [&](const std::string& field) { return column.is_called(field); });
    });
    const bool may_be_header =
        matches > 1 || (matches == 1 && (row.filled > most_filled_above || row.follows_gap));
    if (may_be_header && (!best || matches > best->matches))
      best = Header{separator, row, most_filled_above > 0, matches};
    most_filled_above = std::max(most_filled_above, row.filled);
  }
}

/// The first row that is no title, and is as wide as most of those below it.
std::optional<Header> header_by_width(char separator, std::span<const HeadRow> rows) {
  for (std::size_t index = 0; 2 * index < rows.size(); ++index) {
    const std::span<const HeadRow> below = rows.subspan(index + 1);
    const std::int64_t alike = std::ranges::count_if(below, [&](const HeadRow& row) {
      return row.record.fields.size() == rows[index].record.fields.size();
    });
    // pandas gives its index no name, and a spreadsheet pads a title with empty cells after it.
    const bool is_title = rows[index].filled == 1 && !rows[index].record.fields.front().empty();
    if (!is_title && 3 * alike >= 2 * std::ssize(below)) return Header{separator, rows[index], index > 0};
  }
  return std::nullopt;
}

std::optional<Header> find_header(std::string_view head, bool is_whole, bool is_named_tsv,
                                  std::span<const Column> wanted) {
  std::string separators = is_named_tsv ? "\t,;|" : ",;\t|";
  std::size_t start = 0;
  // Excel takes the separator from a first line such as sep=;
  if (const std::string_view line = head.substr(0, head.find('\n'));
      line.size() == 5 && ascii_lower(line).starts_with("sep=")) {
    separators = line.back();
    start = line.size() + 1;
  }
  std::optional<Header> named;
  std::optional<Header> wide;
  std::optional<Header> first;
  for (const char separator : separators) {
    const std::vector<HeadRow> rows =
        head_rows(head, start, is_whole, {separator, /*skips_spaces=*/separator != ' '});
    prefer_named_header(named, separator, rows, wanted);
    if (!wide) wide = header_by_width(separator, rows);
    if (!first && !rows.empty()) first = Header{separator, rows.front()};
  }
  return named ? named : wide ? wide : first;
}

/// Whether a space follows each separator of the header.
bool is_spaced(std::string_view header, char separator) {
  const std::vector<std::string> fields =
      split_record(header, /*is_whole=*/true, {separator, false, false}).fields;
  return separator != ' ' && fields.size() > 1 && fields[1].starts_with(' ') &&
         std::all_of(fields.begin() + 1, fields.end(),
                     [](const std::string& field) { return field.empty() || field[0] == ' '; });
}

bool has_plain_quotes(std::string_view body, std::size_t width, const Dialect& dialect) {
  while (!body.empty()) {
    const CsvRecord record = split_record(body, /*is_whole=*/false, dialect);
    if (record.flaw == CsvRecord::Flaw::kUnfinished) break;
    if (shows_plain_quotes(record, body, width, dialect)) return true;
    body.remove_prefix(record.size);
  }
  return false;
}

}  // namespace

CsvLayout read_layout(std::string_view head, bool is_whole, bool is_named_tsv,
                      std::span<const Column> wanted) {
  const std::optional<Header> header = find_header(head, is_whole, is_named_tsv, wanted);
  if (!header) return {.body_offset = head.size()};
  const CsvRecord& record = header->row.record;
  CsvLayout layout{.dialect = {record.fields.size() > 1 ? header->separator : Dialect::kNoSeparator,
                               is_spaced(head.substr(header->row.offset, record.size), header->separator)},
                   .may_lack_quotes = header->separator == '\t',
                   .has_title = header->has_title,
                   .header_offset = header->row.offset,
                   .body_offset = header->row.offset + record.size,
                   .most_fields = record.fields.size()};
  for (const std::string& field : record.fields) layout.names.emplace_back(trimmed(field));
  while (layout.names.back().empty()) layout.names.pop_back();

  if (layout.may_lack_quotes)
    layout.dialect.has_quotes =
        !has_plain_quotes(head.substr(layout.body_offset), layout.most_fields, layout.dialect);
  // Some programs end each row with a separator, but not the header.
  const std::vector<HeadRow> rows = head_rows(head, layout.body_offset, is_whole, layout.dialect);
  const auto width = [](const HeadRow& row) { return row.record.fields.size(); };
  if (rows.size() > 1)
    layout.most_fields = std::max(layout.most_fields, width(std::ranges::min(rows, {}, width)));
  return layout;
}

}  // namespace dstrain::data
