// The rows of a CSV or TSV file.

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json_file.h"
#include "base/log.h"
#include "base/unicode.h"
#include "base/units.h"
#include "data/splits/data_file.h"
#include "data/table/csv_layout.h"
#include "data/table/row_source.h"

namespace dstrain::data {
namespace {

class CsvRows final : public RowSource {
 public:
  CsvRows(TextFile file, std::span<const Column> wanted) : file_(std::move(file)) {
    constexpr std::size_t kLayoutBytes = std::size_t{1} << 18U;
    const std::string_view head = file_.peek(kLayoutBytes).substr(0, kLayoutBytes);
    require_utf8();
    const bool is_whole = head.size() < kLayoutBytes;
    // A row that is cut would look narrow.
    const std::string_view lines = is_whole ? head : head.substr(0, head.find_last_of("\r\n") + 1);
    layout_ = read_layout(lines, is_whole, extension_of(file_.path()) == ".tsv", wanted);
    if (layout_.names.empty() && !is_whole)
      refuse("there is no header in the first " + format_bytes(kLayoutBytes));
    skip(layout_.header_offset);
    if (layout_.has_title)
      log::info("{}:{} is the header, and what is above it is left out", file_.path().string(), line_);
    name_columns(wanted);
    skip(layout_.body_offset - layout_.header_offset);
  }

  std::optional<SourceRow> next() override {
    while (!file_.peek().empty()) {
      const CsvRecord record = read_record();
      require_utf8();
      // In a file of one column, that is how an empty text differs from an empty line.
      const bool is_quoted = layout_.names.size() == 1 && file_.peek(2).starts_with(R"("")");
      const bool is_row = (record.filled_count() > 0 || is_quoted) && !repeats_header(record);
      if (is_row) check_width(record);
      const std::int64_t line = line_;
      skip(record.size);
      if (!is_row || is_remark(record)) continue;
      jinja::Entries cells;
      cells.reserve(columns_.size());
      for (const auto& [name, index] : columns_)
        cells.emplace_back(name, jinja::text_value(record.fields[index]));
      return SourceRow{std::move(cells), line};
    }
    return std::nullopt;
  }

  [[nodiscard]] const TextFile* text() const override { return &file_; }

 private:
  /// A column with no name, such as pandas' index, is left out. So is a second of one name, unless it is
  /// wanted.
  void name_columns(std::span<const Column> wanted) {
    if (layout_.most_fields > kMaxColumns)
      refuse(fmt::format("there are more than the limit of {} columns", format_count(kMaxColumns)));
    std::set<std::string_view> seen;
    for (std::size_t index = 0; index < layout_.names.size(); ++index) {
      const std::string& name = layout_.names[index];
      if (name.empty()) continue;
      const bool is_wanted =
          std::ranges::any_of(wanted, [&](const Column& column) { return column.is_called(name); });
      if (is_wanted) wanted_fields_.push_back(index);
      if (seen.insert(name).second) {
        columns_.emplace_back(jinja::text_value(name), index);
      } else if (is_wanted) {
        refuse(fmt::format("two columns are called {}; rename one", json_quote(name)));
      }
    }
  }

  CsvRecord read_record() {
    using enum CsvRecord::Flaw;
    for (std::size_t size = 1;;) {
      const std::string_view rest = file_.peek(size);
      const bool is_whole = rest.size() < size;
      CsvRecord record = split_record(rest, is_whole, layout_.dialect);
      const bool is_too_long = std::cmp_greater(record.size, kMaxRowBytes);
      if (record.flaw == kUnfinished && !is_whole && !is_too_long) {
        size = 2 * rest.size();
      } else if (layout_.may_lack_quotes && layout_.dialect.has_quotes &&
                 shows_plain_quotes(record, rest, layout_.most_fields, layout_.dialect)) {
        layout_.dialect.has_quotes = false;
      } else if (is_too_long) {
        refuse(fmt::format("the row does not end within the limit of {}; close its quote, or split its text",
                           format_bytes(kMaxRowBytes)));
      } else if (record.flaw == kUnfinished) {
        refuse("a quote opens a field and none closes it, so the file is truncated or that quote is stray");
      } else if (record.flaw == kStrayQuote) {
        refuse(
            R"(a field in quotes goes on after its closing quote, or lacks one; write a quote inside a field as "", and the whole field in quotes)");
      } else {
        return record;
      }
    }
  }

  /// Such as a row of totals or of units, which has none of an example's parts.
  [[nodiscard]] bool is_remark(const CsvRecord& record) const {
    return wanted_fields_.size() > 1 && std::ranges::all_of(wanted_fields_, [&](std::size_t index) {
             return trimmed(record.fields[index]).empty();
           });
  }

  /// As in files that were joined.
  [[nodiscard]] bool repeats_header(const CsvRecord& record) const {
    return columns_.size() > 1 && record.fields.size() >= layout_.names.size() &&
           std::equal(layout_.names.begin(), layout_.names.end(), record.fields.begin(),
                      [](const std::string& name, std::string_view field) {
                        return name == trimmed(field.substr(
                                           field.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
                      });
  }

  // An empty field too many is a fault too: a separator in an earlier field may have pushed it there.
  void check_width(const CsvRecord& record) const {
    const std::vector<std::string>& fields = record.fields;
    const std::size_t named = layout_.names.size();
    if (named <= fields.size() && fields.size() <= layout_.most_fields &&
        std::ranges::all_of(std::span(fields).subspan(named),
                            [](const std::string& field) { return trimmed(field).empty(); }))
      return;
    const std::string separator = json_quote({&layout_.dialect.separator, 1});
    refuse(
        fmt::format("the row has {}{} {}, and the header names {}; {}", fields.size(),
                    fields.size() > kMaxColumns ? " or more" : "",
                    fields.size() == 1 ? "field, " + quoted_start(fields.front()) : "fields", named,
                    fields.size() > named
                        ? fmt::format("put quotes around a field that has a {} in it", separator)
                        : "add the missing ones, or put quotes around a field that has a line break in it"));
  }

  // Spreadsheets save in the system's encoding unless asked, so an invalid byte is no stray one.
  void require_utf8() const {
    if (file_.replacement_count() == 0) return;
    throw InputError(
        "{}:{}: this is not UTF-8 text. Save the table as \"CSV UTF-8\", or convert it, for example with "
        "`iconv -f "
        "WINDOWS-1252 -t UTF-8`",
        file_.path().string(), file_.first_replacement_line());
  }

  void skip(std::size_t size) {
    const std::string_view skipped = file_.peek(size).substr(0, size);
    line_ += std::ranges::count(skipped, '\n') + static_cast<int>(skipped.ends_with('\r'));
    file_.skip(size);
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError("{}:{}: {}", file_.path().string(), line_, cause);
  }

  TextFile file_;
  std::int64_t line_ = 1;
  CsvLayout layout_;
  std::vector<std::pair<jinja::Value, std::size_t>> columns_;  ///< Each name, and the place of its field.
  std::vector<std::size_t> wanted_fields_;
};

}  // namespace

std::unique_ptr<RowSource> csv_rows(TextFile file, std::span<const Column> wanted) {
  return std::make_unique<CsvRows>(std::move(file), wanted);
}

}  // namespace dstrain::data
