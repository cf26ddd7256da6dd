#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dstrain::data {

/// As in Excel.
constexpr std::size_t kMaxColumns = 16'384;

/// How a CSV or TSV file is written.
struct Dialect {
  /// For a file of one column. No valid UTF-8 has this byte.
  static constexpr char kNoSeparator = '\xFE';

  char separator = ',';
  bool skips_spaces = false;  ///< Those around a field.
  bool has_quotes = true;     ///< If not, a quote is a character like any other.
};

struct CsvRecord {
  enum class Flaw : std::uint8_t {
    kNone,
    kUnfinished,  ///< The text ends first.
    kStrayQuote,  ///< A field goes on after its closing quote.
  };

  std::vector<std::string> fields;  ///< At most one more than `kMaxColumns`.
  std::size_t size = 0;             ///< In bytes, with its line end.
  Flaw flaw = Flaw::kNone;

  /// The fields that are more than white space.
  [[nodiscard]] std::size_t filled_count() const;
};

/// The first record of `text`, by libcsv. `is_whole` says that the file ends where `text` does. A quote
/// inside a field that does not begin with one is kept, as by Python and Excel.
CsvRecord split_record(std::string_view text, bool is_whole, const Dialect& dialect);

/// Whether `record`, the first of `text`, shows that its quotes are only characters, as in the TSV files that
/// programs write without a library: it cannot be read with them, or they would join lines that are whole
/// rows.
bool shows_plain_quotes(const CsvRecord& record, std::string_view text, std::size_t width,
                        const Dialect& dialect);

}  // namespace dstrain::data
