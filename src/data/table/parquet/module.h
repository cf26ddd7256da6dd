#pragma once

#include <cstdint>
#include <string>
#include <string_view>

/// What dstrain shares with libdstrain_parquet.so. Only that module links Arrow, so Arrow's 50 MB are loaded
/// only for a Parquet file, and the program runs without them. Everything throws std::exception with Arrow's
/// reason.
namespace dstrain::data {

/// Receives a row as a dict, a value at a time.
class CellSink {
 public:
  virtual ~CellSink() = default;

  virtual void add_none() = 0;
  virtual void add_flag(bool flag) = 0;
  virtual void add_whole(std::int64_t number) = 0;
  virtual void add_real(double number) = 0;
  /// Valid UTF-8.
  virtual void add_text(std::string_view text) = 0;
  /// Makes a list of the last `count` values.
  virtual void end_list(std::size_t count) = 0;
  /// Makes a dict of the last `count` pairs of a text and a value.
  virtual void end_dict(std::size_t count) = 0;
};

class ParquetFile {
 public:
  virtual ~ParquetFile() = default;

  [[nodiscard]] virtual std::int64_t row_count() const = 0;
  /// Empty if it has no such key.
  [[nodiscard]] virtual std::string metadata(std::string_view key) const = 0;
  /// Returns false at the end.
  virtual bool read_row(CellSink& sink) = 0;
};

}  // namespace dstrain::data

/// The caller owns the result.
extern "C" dstrain::data::ParquetFile* dstrain_open_parquet(const char* path, int max_depth);
