#include "data/table/row.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/error.h"
#include "base/json_file.h"
#include "base/unicode.h"
#include "data/table/formats.h"
#include "data/table/literal.h"
#include "jinja/printing.h"

namespace dstrain::data {
namespace {

/// With each accent composed, since macOS stores it as a character of its own.
std::string composed(std::string_view text) {
  utf8proc_uint8_t* bytes = nullptr;
  const utf8proc_ssize_t size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                             std::ssize(text), &bytes, UTF8PROC_COMPOSE);
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(bytes, std::free);
  DS_ASSERT(size >= 0);
  return {bytes, bytes + size};
}

}  // namespace

std::string describe_place(const std::filesystem::path& file, std::int64_t line) {
  return fmt::format("{}:{}{}", file.string(), is_parquet(file) ? " row " : "", line);
}

std::string quoted_start(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  return json_quote(text.size() > kLongest ? text.substr(0, previous_code_point(text, kLongest)) : text);
}

std::string list_columns(const jinja::Entries& cells) {
  constexpr std::size_t kLongest = 1000;
  std::string list;
  for (const auto& [name, cell] : cells) {
    if (list.size() > kLongest) return list + " and more";
    list += (list.empty() ? "" : ", ") + quoted_start(name.text()->bytes());
  }
  return list;
}

const jinja::Entries::value_type* Row::find(const Column& column) const {
  const auto name_of_cell = [](const jinja::Entries::value_type& cell) { return cell.first.text()->bytes(); };
  for (const std::string_view name : column.names()) {
    auto found = std::ranges::find(cells(), name, name_of_cell);
    if (found == cells().end())
      found = std::ranges::find_if(
          cells(), [&](std::string_view own) { return is_same_name(own, name); }, name_of_cell);
    if (found != cells().end()) return &*found;
  }
  return nullptr;
}

std::optional<std::string_view> Row::name_of(const Column& column) const {
  const auto* cell = find(column);
  return cell != nullptr ? std::optional(cell->first.text()->bytes()) : std::nullopt;
}

const jinja::Value& Row::at(const Column& column) const {
  if (const auto* cell = find(column)) return cell->second;
  throw InputError(
      "{}: there is no column {}{}; name the right one in data.columns.{}{}", describe_place(),
      quoted_start(column.names().front()), cells().empty() ? "" : ", only " + list_columns(cells()),
      column.key,
      is_parquet(file_->path) || is_named_json(file_->path) ? "" : ", or if the file has no header, add one");
}

void Row::refuse(const Column& column, std::string_view problem) const {
  throw InputError("{}: the column {} {}", describe_place(),
                   quoted_start(name_of(column).value_or(column.key)), problem);
}

std::string Row::text_of(const Column& column, const jinja::Value& value) const {
  if (value.text() != nullptr) return std::string(value.text()->bytes());
  if (value.is<jinja::None>()) return "";
  if (!value.is_number()) refuse(column, fmt::format("has {}, where a string is needed", value.describe()));
  return std::string(jinja::printed(value).text()->bytes());
}

std::string Row::label_of(const Column& column, const jinja::Value& value) const {
  std::string label = composed(trimmed(text_of(column, value)));
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(label.data(), label.data() + label.size(), number);
  const std::string_view rest = std::string_view(label).substr(end - label.data());
  // pandas makes floats of a column of whole numbers that has a gap.
  if (error != std::errc() || (!rest.empty() && rest != ".0")) return label;
  const std::vector<std::string>* names = class_names(column);
  if (names == nullptr || value.text() != nullptr) return label.substr(0, label.size() - rest.size());
  if (number < -1 || number >= std::ssize(*names))
    refuse(column,
           fmt::format("has the class {}, and the file's metadata names only {}", number, names->size()));
  return number < 0 ? "" : (*names)[number];
}

jinja::Items Row::items(const Column& column) const {
  const jinja::Value cell = unpacked(at(column));
  if (cell.list() != nullptr) return cell.list()->items;
  const std::string text = text_of(column, cell);
  // NumPy writes ... for the middle of a long list.
  const std::string_view spelt = trimmed(text);
  if (spelt.starts_with("['") || spelt.starts_with("[\"") ||
      (spelt.starts_with('[') && spelt.find("...") != std::string_view::npos &&
       spelt.find_first_not_of("[]0123456789-., \n") == std::string_view::npos))
    refuse(column, "has a list that is cut short or badly quoted; write it as JSON");
  jinja::Items words;
  for (std::size_t begin = 0, end = 0; (begin = text.find_first_not_of(kBlanks, end)) != std::string::npos;) {
    end = text.find_first_of(kBlanks, begin);
    words.push_back(jinja::text_value(std::string_view(text).substr(begin, end - begin)));
  }
  return words;
}

std::string Row::text(const Column& column) const { return text_of(column, at(column)); }

std::string Row::label(const Column& column) const { return label_of(column, at(column)); }

std::vector<std::string> Row::texts(const Column& column) const {
  std::vector<std::string> texts;
  for (const jinja::Value& item : items(column)) texts.push_back(text_of(column, item));
  return texts;
}

std::vector<std::string> Row::labels(const Column& column) const {
  std::vector<std::string> labels;
  for (const jinja::Value& item : items(column)) labels.push_back(label_of(column, item));
  return labels;
}

const std::vector<std::string>* Row::class_names(const Column& column) const {
  const auto found = file_->class_names.find(name_of(column).value_or(""));
  return found != file_->class_names.end() ? &found->second : nullptr;
}

}  // namespace dstrain::data
