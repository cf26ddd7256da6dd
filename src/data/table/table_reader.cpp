#include "data/table/table_reader.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/unicode.h"
#include "data/table/row_source.h"

namespace dstrain::data {
namespace {

std::unique_ptr<RowSource> open_rows(TableFile& table, std::span<const Column> wanted) {
  refuse_unread_table(table.path);
  if (is_parquet(table.path)) return parquet_rows(table);
  TextFile file(table.path);
  // An object, or a list of them, begins with {" apart from white space.
  std::string start(file.peek().substr(0, 256));
  std::erase_if(start, [](char c) { return kBlanks.find(c) != std::string_view::npos; });
  const bool is_json = is_named_json(table.path) || start.starts_with("{\"") || start.starts_with("[{\"");
  return is_json ? json_rows(std::move(file)) : csv_rows(std::move(file), wanted);
}

DataFile file_of_any_size(const fs::path& path) {
  std::error_code unreadable;  // Opening it reports that.
  const std::uintmax_t size = fs::file_size(path, unreadable);
  return {path, unreadable ? 0 : static_cast<std::int64_t>(size)};
}

std::string advice_for_missing_table(const fs::path& /*path*/, Split split) {
  return fmt::format("set {} to a CSV, TSV, JSON Lines or Parquet file, or a folder of them", key_of(split));
}

std::string describe_lack_of_table(const fs::path& folder, Split split) {
  return fmt::format(
      "{}: the folder {} has no .csv, .tsv, .jsonl, .json or .parquet file; name the file itself",
      key_of(split), folder.string());
}

}  // namespace

const DataFormat kTableFormat{
    .is_data = [](const fs::path& file, Split /*split*/) { return is_named_table(file); },
    .enters = [](const fs::path& /*folder*/) { return true; },
    .advice_for_missing = advice_for_missing_table,
    .describe_lack = describe_lack_of_table};

TableReader::TableReader(std::vector<DataFile> files, std::vector<Column> wanted)
    : files_(std::move(files)), wanted_(std::move(wanted)), total_size_(total_size(files_)) {}

TableReader::TableReader(const fs::path& file, std::vector<Column> wanted)
    : TableReader(std::vector{file_of_any_size(file)}, std::move(wanted)) {}

TableReader::TableReader(TableReader&& other) noexcept = default;
TableReader::~TableReader() = default;

std::optional<Row> TableReader::next() {
  for (; file_ < std::ssize(files_); close_file()) {
    if (!source_) {
      TableFile table{.path = files_[file_].path};
      source_ = open_rows(table, wanted_);
      shared_ = std::make_shared<const TableFile>(std::move(table));
    }
    if (std::optional<SourceRow> row = source_->next())
      return Row(shared_, {file_, row->line}, std::move(row->cells));
  }
  return std::nullopt;
}

void TableReader::close_file() {
  earlier_replacements_ = replacements();
  earlier_bytes_ = bytes_read();
  earlier_size_ += files_[file_++].size;
  source_.reset();
}

double TableReader::progress() const {
  return static_cast<double>(earlier_size_ + (source_ ? source_->stored_offset() : 0)) /
         static_cast<double>(std::max<std::int64_t>(total_size_, 1));
}

// Parquet's index is at its end.
std::int64_t TableReader::bytes_read() const {
  if (!source_) return earlier_bytes_;
  return earlier_bytes_ +
         (source_->text() != nullptr ? source_->text()->input().offset() : files_[file_].size);
}

Replacements TableReader::replacements() const {
  Replacements all = earlier_replacements_;
  if (const TextFile* text = source_ ? source_->text() : nullptr)
    all.add(text->replacement_count(), file_, text->first_replacement_line());
  return all;
}

}  // namespace dstrain::data
