#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/table/column.h"
#include "data/table/csv_record.h"

namespace dstrain::data {

/// What the start of a CSV or TSV file shows of the whole.
struct CsvLayout {
  Dialect dialect;
  bool may_lack_quotes = false;  ///< Whether a later row may yet show that its quotes are only characters.
  bool has_title = false;        ///< Whether there is text above the header.
  std::size_t header_offset = 0;
  std::size_t body_offset = 0;
  /// Without the white space around them, and up to the last column that has a name. None for an empty file.
  std::vector<std::string> names;
  std::size_t most_fields = 0;  ///< Of a row, with the empty columns at its end.
};

/// Finds the separator and the header in `head`, the start of a file, or all of it if `is_whole`. The header
/// is the row that has most of the `wanted` columns, or else the first that is as wide as those below it.
CsvLayout read_layout(std::string_view head, bool is_whole, bool is_named_tsv,
                      std::span<const Column> wanted);

}  // namespace dstrain::data
