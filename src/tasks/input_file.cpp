#include "tasks/input_file.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/error.h"
#include "base/text_file.h"
#include "base/units.h"
#include "data/table/row_source.h"
#include "data/table/table_reader.h"

namespace dstrain::tasks {
namespace {

/// A number stays one, so that the output can be joined to the input.
nlohmann::ordered_json id_of(const data::Row& row) {
  const data::Column column{"id"};
  if (!row.has(column)) return nullptr;
  const jinja::Value& id = row.at(column);
  if (id.is<std::int64_t>()) return id.as_whole();
  if (id.is<double>()) return id.as_number();
  return id.is<jinja::None>() ? nlohmann::ordered_json() : nlohmann::ordered_json(row.text(column));
}

InputRow input_row_of(const data::Row& row, std::span<const InputColumn> columns) {
  InputRow read{.place = row.describe_place(), .id = id_of(row), .cells = row.as_dict()};
  for (const InputColumn& wanted : columns) {
    const data::Column column{wanted.key, wanted.name};
    if (wanted.content == InputColumn::Content::kAny || (!wanted.required && !row.has(column))) continue;
    if (wanted.content == InputColumn::Content::kList) {
      read.fields[wanted.key] = row.texts(column);
    } else {
      read.fields[wanted.key] = row.text(column);
    }
  }
  return read;
}

void read_table_rows(const fs::path& input, std::span<const InputColumn> columns, const RowVisitor& visit) {
  std::vector<data::Column> wanted = {{"id"}};  // So a row that has nothing else is still answered.
  for (const InputColumn& column : columns) wanted.push_back({column.key, column.name});
  data::TableReader reader(input, wanted);
  while (const std::optional<data::Row> row = reader.next()) visit(input_row_of(*row, columns));
  reader.replacements().warn("--input", std::array{data::DataFile{input}});
}

/// The next line, without its end. None at the end of the file.
std::optional<std::string> next_line(TextFile& file) {
  if (file.peek().empty()) return std::nullopt;
  std::string line;
  for (std::string_view rest = file.peek(); !rest.empty() && !file.accept("\n"); rest = file.peek()) {
    const std::string_view part = file.peek().substr(0, file.peek().find('\n'));
    line += part;
    file.skip(part.size());
    if (std::ssize(line) > data::kMaxRowBytes)
      throw InputError("{}: the line is longer than the limit of {}; put each row on a line of its own",
                       file.place(), format_bytes(data::kMaxRowBytes));
  }
  return line;
}

void read_lines(const fs::path& input, const InputColumn& column, const RowVisitor& visit) {
  TextFile file(input);
  const jinja::Value name = jinja::text_value(data::Column{column.key, column.name}.names().front());
  for (std::int64_t number = 1; const std::optional<std::string> line = next_line(file); ++number) {
    if (data::trimmed(*line).empty()) continue;
    visit({.place = fmt::format("{}:{}", input.string(), number),
           .fields = {{column.key, *line}},
           .cells = jinja::Entries{{name, jinja::text_value(*line)}}});
  }
  data::Replacements{file.replacement_count(), 0, file.first_replacement_line()}.warn(
      "--input", std::array{data::DataFile{input}});
}

/// Whether the text begins with a header between tabs, as a spreadsheet saves a .txt file.
bool has_header(std::string_view text, std::span<const InputColumn> columns) {
  const std::string line(text.substr(0, text.find('\n')));
  if (line.find('\t') == std::string::npos) return false;
  std::istringstream names(line);
  for (std::string name; std::getline(names, name, '\t');) {
    const auto is_wanted = [&](const InputColumn& each) {
      return data::Column{each.key, each.name}.is_called(name);
    };
    if (std::ranges::any_of(columns, is_wanted)) return true;
  }
  return false;
}

/// A file without a table's extension is plain text, unless it is JSON, has a header, or the task needs
/// several columns.
bool is_plain_text(const fs::path& input, std::span<const InputColumn> columns) {
  data::refuse_unread_table(input);
  if (data::is_named_table(input) || data::is_parquet(input) ||
      std::ranges::count(columns, true, &InputColumn::required) > 1)
    return false;
  TextFile file(input);
  const std::string_view start = file.peek(1U << 16U);
  return !start.starts_with("{\"") && !has_header(start, columns);
}

}  // namespace

void read_input(const fs::path& input, const InputFormat& format, const RowVisitor& visit) {
  std::error_code absent;
  if (!fs::exists(input, absent)) throw InputError("--input is {}, which does not exist", input.string());
  if (fs::is_other(input))
    throw InputError("--input is {}, which cannot be read more than once. Save it to a file", input.string());
  std::int64_t count = 0;
  const RowVisitor number = [&](InputRow row) {
    row.number = ++count;
    visit(std::move(row));
  };
  if (format.read_own && format.read_own(input, number)) return;
  if (format.columns.empty()) throw InputError("this model's task reads no --input");
  if (fs::is_directory(input))
    throw InputError("--input is {}, which is a folder. Name one file", input.string());
  is_plain_text(input, format.columns) ? read_lines(input, format.columns.front(), number)
                                       : read_table_rows(input, format.columns, number);
}

}  // namespace dstrain::tasks
