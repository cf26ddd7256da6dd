#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "data/splits/data_file.h"
#include "data/table/formats.h"
#include "data/table/replacements.h"
#include "data/table/row.h"

/// The one reader of tables: CSV, TSV, JSON Lines, a JSON list of objects, and Parquet. All but Parquet may
/// be gzipped.
namespace dstrain::data {

/// Part of the key of every cache that is made from tables. Raise it whenever any file gives other rows.
constexpr int kTableVersion = 1;

/// The files of a folder and its subfolders that are named as tables.
extern const DataFormat kTableFormat;

class RowSource;

/// Streams the rows of some files in order. A CSV file's empty rows are left out. Throws InputError with the
/// file and the place.
class TableReader {
 public:
  /// `wanted` are the columns that the caller may read. They tell a CSV file's header from a title above it.
  TableReader(std::vector<DataFile> files, std::vector<Column> wanted);
  TableReader(const fs::path& file, std::vector<Column> wanted);
  TableReader(TableReader&& other) noexcept;
  ~TableReader();

  /// None at the end.
  std::optional<Row> next();

  /// The share of the files that has been read, for a ProgressMeter.
  [[nodiscard]] double progress() const;
  /// How many of the files' bytes, once inflated, the rows so far depend on.
  [[nodiscard]] std::int64_t bytes_read() const;
  /// The invalid characters so far, which the caller warns of.
  [[nodiscard]] Replacements replacements() const;

 private:
  void close_file();

  std::vector<DataFile> files_;
  std::vector<Column> wanted_;
  std::int64_t file_ = 0;
  std::shared_ptr<const TableFile> shared_;
  std::unique_ptr<RowSource> source_;
  std::int64_t total_size_;  ///< On the disk.
  std::int64_t earlier_size_ = 0;
  std::int64_t earlier_bytes_ = 0;
  Replacements earlier_replacements_;
};

}  // namespace dstrain::data
