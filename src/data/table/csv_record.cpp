#include "data/table/csv_record.h"

#include <csv.h>

#include <algorithm>

#include "base/error.h"
#include "data/table/column.h"

namespace dstrain::data {
namespace {

/// libcsv's parser, for one record.
class CsvParser {
 public:
  explicit CsvParser(const Dialect& dialect) {
    constexpr unsigned char kNoQuote = 0xFF;
    csv_init(&parser_, kOptions);
    csv_set_delim(&parser_, dialect.separator);
    csv_set_quote(&parser_, dialect.has_quotes ? '"' : kNoQuote);
    csv_set_space_func(
        &parser_, dialect.skips_spaces ? +[](unsigned char c) { return static_cast<int>(c == ' '); }
                                       : +[](unsigned char /*c*/) { return 0; });
  }
  CsvParser(const CsvParser&) = delete;
  CsvParser& operator=(const CsvParser&) = delete;
  ~CsvParser() { csv_free(&parser_); }

  /// Takes text with at most one line end, at its end. Returns whether the record is still unfinished.
  bool add_line(std::string_view line) {
    // The library's buffer grows by a fixed amount.
    csv_set_blk_size(&parser_, std::max(line.size(), csv_get_buffer_size(&parser_)) + 1);
    for (line.remove_prefix(parse(line)); !line.empty(); line.remove_prefix(parse(line))) {
      DS_ASSERT(csv_error(&parser_) == CSV_EPARSE);
      if (parser_.quoted != 0) {
        record.flaw = CsvRecord::Flaw::kStrayQuote;
        break;
      }
      // Strict mode also stops at the quote in `a 5" disk`.
      csv_set_opts(&parser_, CSV_REPALL_NL);
      line.remove_prefix(parse(line.substr(0, 1)));
      csv_set_opts(&parser_, kOptions);
    }
    return record.flaw == CsvRecord::Flaw::kUnfinished;
  }

  CsvRecord record{.flaw = CsvRecord::Flaw::kUnfinished};

 private:
  static constexpr unsigned char kOptions = CSV_STRICT | CSV_REPALL_NL;

  std::size_t parse(std::string_view text) {
    const auto end_field = [](void* bytes, std::size_t size, void* own) {
      std::vector<std::string>& fields = static_cast<CsvRecord*>(own)->fields;
      if (fields.size() <= kMaxColumns) fields.emplace_back(static_cast<const char*>(bytes), size);
    };
    const auto end_record = [](int /*line_end*/, void* own) {
      static_cast<CsvRecord*>(own)->flaw = CsvRecord::Flaw::kNone;
    };
    return csv_parse(&parser_, text.data(), text.size(), end_field, end_record, &record);
  }

  csv_parser parser_{};
};

}  // namespace

std::size_t CsvRecord::filled_count() const {
  return std::ranges::count_if(fields, [](const std::string& field) { return !trimmed(field).empty(); });
}

CsvRecord split_record(std::string_view text, bool is_whole, const Dialect& dialect) {
  CsvParser parser(dialect);
  std::size_t& size = parser.record.size;
  bool is_unfinished = true;
  while (is_unfinished && size < text.size()) {
    const std::string_view rest = text.substr(size);
    const std::string_view line(rest.begin(),
                                std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r'; }));
    is_unfinished = parser.add_line(rest.substr(0, line.size() + 1));
    size += std::min(line.size() + 1, rest.size());
  }
  if (is_unfinished && is_whole) parser.add_line("\n");
  return std::move(parser.record);
}

bool shows_plain_quotes(const CsvRecord& record, std::string_view text, std::size_t width,
                        const Dialect& dialect) {
  const bool is_sound = record.flaw == CsvRecord::Flaw::kNone;
  std::size_t lines = 0;
  for (text = text.substr(0, record.size); !text.empty() && (is_sound || lines == 0); ++lines) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (std::ranges::count(line, dialect.separator) + std::size_t{1} != width) return false;
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return !is_sound || (lines > 1 && width > 1) || record.fields.size() != width;
}

}  // namespace dstrain::data
