#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "base/text_file.h"
#include "data/table/row.h"

/// What TableReader needs of each format. Everything throws InputError with the file and the place.
namespace dstrain::data {

/// The limit of a row in a text file.
constexpr std::int64_t kMaxRowBytes = std::int64_t{16} << 20U;

struct SourceRow {
  jinja::Value cells;  ///< A dict.
  std::int64_t line = 0;
};

class RowSource {
 public:
  virtual ~RowSource() = default;

  /// None at the end.
  virtual std::optional<SourceRow> next() = 0;
  /// Null for Parquet.
  [[nodiscard]] virtual const TextFile* text() const = 0;
  /// How many of the bytes on the disk have been read, roughly.
  [[nodiscard]] virtual std::int64_t stored_offset() const { return text()->input().stored_offset(); }
};

/// CSV or TSV. `wanted` tells the header from what is above it.
std::unique_ptr<RowSource> csv_rows(TextFile file, std::span<const Column> wanted);
/// JSON objects, whether they stand one to a line, spread over lines, or in a list.
std::unique_ptr<RowSource> json_rows(TextFile file);
/// Also fills in the file's class names.
std::unique_ptr<RowSource> parquet_rows(TableFile& file);

}  // namespace dstrain::data
