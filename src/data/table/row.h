#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/table/column.h"
#include "jinja/value.h"

namespace dstrain::data {

/// Where a row is. It is a plain record, so a cache can keep it.
struct RowPlace {
  std::int64_t file = 0;  ///< Among the files that were read.
  std::int64_t line = 0;  ///< Where it begins, or in Parquet the row's number. From 1.
};

/// What the rows of one file share.
struct TableFile {
  std::filesystem::path path;
  /// By column, the classes that its numbers stand for, which the hub keeps in Parquet's metadata.
  std::map<std::string, std::vector<std::string>, std::less<>> class_names;
};

/// "tickets.csv:12", or "train.parquet: row 12".
std::string describe_place(const std::filesystem::path& file, std::int64_t line);

/// The start of a text in quotes, for a message.
std::string quoted_start(std::string_view text);

/// The keys of `cells` in quotes, for a message.
std::string list_columns(const jinja::Entries& cells);

/// One row of a table. A cell of a CSV file is a string. Others may also be None, numbers, lists or dicts.
/// Copies are cheap. Everything throws InputError with the row's place, and for a column that is missing
/// lists those that there are.
class Row {
 public:
  /// `cells` is a dict.
  Row(std::shared_ptr<const TableFile> file, RowPlace place, jinja::Value cells)
      : file_(std::move(file)), place_(place), cells_(std::move(cells)) {}

  /// The column's name in the file, or none if the row lacks it. It does not throw.
  [[nodiscard]] std::optional<std::string_view> name_of(const Column& column) const;
  [[nodiscard]] bool has(const Column& column) const { return name_of(column).has_value(); }
  [[nodiscard]] const jinja::Value& at(const Column& column) const;

  /// A string as it is, or a number as Python prints it. Empty for None.
  [[nodiscard]] std::string text(const Column& column) const;
  /// A list of such texts. A string is a list as JSON, Python or NumPy writes one, or else words with white
  /// space between them.
  [[nodiscard]] std::vector<std::string> texts(const Column& column) const;

  /// The name of a class, in NFC and without the white space around it. A number is looked up in
  /// `class_names`, and 1.0 is "1". Empty if there is none: the cell is blank or None, or the hub's -1.
  [[nodiscard]] std::string label(const Column& column) const;
  /// A list of those, written as for `texts`.
  [[nodiscard]] std::vector<std::string> labels(const Column& column) const;
  /// The classes of the column in the file's metadata, in order. Null if it has none.
  [[nodiscard]] const std::vector<std::string>* class_names(const Column& column) const;

  /// By name, in the file's order.
  [[nodiscard]] const jinja::Entries& cells() const { return cells_.dict()->entries; }
  [[nodiscard]] const jinja::Value& as_dict() const { return cells_; }
  [[nodiscard]] RowPlace place() const { return place_; }
  [[nodiscard]] std::string describe_place() const { return data::describe_place(file_->path, place_.line); }
  /// Throws InputError: "PLACE: the column NAME `problem`".
  [[noreturn]] void refuse(const Column& column, std::string_view problem) const;

 private:
  [[nodiscard]] const jinja::Entries::value_type* find(const Column& column) const;
  [[nodiscard]] std::string text_of(const Column& column, const jinja::Value& value) const;
  [[nodiscard]] std::string label_of(const Column& column, const jinja::Value& value) const;
  [[nodiscard]] jinja::Items items(const Column& column) const;

  std::shared_ptr<const TableFile> file_;
  RowPlace place_;
  jinja::Value cells_;
};

}  // namespace dstrain::data
