#include "data/labelled/conll.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json_file.h"
#include "base/unicode.h"
#include "base/units.h"
#include "data/splits/data_file.h"
#include "data/table/formats.h"

namespace dstrain::data {
namespace {

using Fields = std::vector<std::string>;

constexpr std::string_view kDocumentStart = "-DOCSTART-";
constexpr std::size_t kConlluColumns = 10;
constexpr std::size_t kConlluPartOfSpeech = 3;

/// A field as it was before a spreadsheet put it in quotes. Quotes that none would add belong to the word.
std::string without_quotes(const std::string& field, bool are_all_quoted) {
  if (field.size() < 3 || !field.starts_with('"') || !field.ends_with('"')) return field;
  std::string inner;
  for (std::size_t at = 1; at + 1 < field.size(); ++at) {
    inner += field[at];
    if (field[at] != '"') continue;
    ++at;
    if (at + 1 == field.size() || field[at] != '"') return field;
  }
  return are_all_quoted || inner.find_first_of("\",;") != std::string::npos ? inner : field;
}

bool has_inner_tab(std::string_view line) {
  return line.substr(0, line.find_last_not_of(kBlanks) + 1).find('\t', line.find_first_not_of(kBlanks)) !=
         std::string_view::npos;
}

/// The fields that are not empty. Between tabs they may hold spaces.
Fields fields_of(std::string_view line) {
  const std::string_view separators = has_inner_tab(line) ? "\t" : kBlanks;
  Fields fields;
  for (std::size_t begin = 0, end = 0;
       (begin = line.find_first_not_of(kBlanks, end)) != std::string_view::npos;) {
    end = line.find_first_of(separators, begin);
    const std::string_view field = line.substr(begin, end - begin);
    fields.emplace_back(field.substr(0, field.find_last_not_of(kBlanks) + 1));
  }
  const bool are_all_quoted = fields.size() > 1 && std::ranges::all_of(fields, [](const std::string& field) {
                                return field.starts_with('"');
                              });
  if (are_all_quoted) std::erase(fields, R"("")");
  for (std::string& field : fields) field = without_quotes(field, are_all_quoted);
  return fields;
}

std::optional<std::size_t> column_number_in(std::string_view text) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// The place in a header of the column that has one of the names of `column`, or one that is usual in CoNLL.
std::optional<std::size_t> place_in_header(const Fields& header, const Column& column) {
  const bool is_named = !column.given.empty() && !column_number_in(column.given);
  std::vector<std::string_view> names = is_named ? column.names() : std::vector<std::string_view>();
  if (!is_named && column.key == "tokens") names = {"tokens", "token", "words", "word", "form", "text"};
  if (!is_named && column.key == "tags")
    names = {"tags", "tag", "ner_tags", "ner_tag", "ner", "labels", "label"};
  for (const std::string_view name : names) {
    const auto found =
        std::ranges::find_if(header, [&](const std::string& field) { return is_same_name(field, name); });
    if (found != header.end()) return found - header.begin();
  }
  return std::nullopt;
}

/// The place in a header of the column that says which sentence a word is in.
std::optional<std::size_t> place_of_sentence_id(const Fields& header) {
  for (const char* name : {"sentence_id", "sent_id", "sentence #", "sentence"}) {
    if (const std::optional<std::size_t> place = place_in_header(header, {"", name})) return place;
  }
  return std::nullopt;
}

/// The first lines of a file, which show how it is laid out.
struct Opening {
  struct Line {
    std::int64_t number = 0;
    Fields fields;
    bool has_tabs = false;
  };

  explicit Opening(TextFile& file) {
    std::string_view text = file.peek(ConllReader::kMaxLineBytes);
    if (text.size() >= ConllReader::kMaxLineBytes)
      text = text.substr(0, text.rfind('\n', ConllReader::kMaxLineBytes - 1) + 1);
    std::vector<Line> hashed;  // Comments, most likely.
    for (std::int64_t number = 1; !text.empty(); ++number) {
      const std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
      Fields fields = fields_of(line);
      if (fields.empty() || fields.front() == kDocumentStart) {
        has_blank_line |= !lines.empty();
      } else {
        (line.starts_with('#') ? hashed : lines).push_back({number, std::move(fields), has_inner_tab(line)});
      }
    }
    if (lines.empty()) lines = hashed;
    std::map<std::size_t, std::size_t> tally;
    for (const Line& line : lines) ++tally[line.fields.size()];
    std::size_t most = 0;
    for (const auto& [count, times] : tally) {
      if (times >= most) std::tie(columns, most) = std::tie(count, times);
    }
  }

  template <class Predicate>
  [[nodiscard]] bool mostly(const Predicate& holds) const {
    return 2 * std::ranges::count_if(lines, holds) > std::ssize(lines);
  }

  /// Whether the first column counts the words.
  [[nodiscard]] bool numbers_words() const {
    std::optional<std::size_t> before;
    return columns > 2 && mostly([&](const Line& line) {
             const std::optional<std::size_t> number = column_number_in(line.fields.front());
             const bool is_next = number && (*number <= 1 || *number - 1 == before);
             if (number) before = number;
             return is_next;
           });
  }

  /// Whether a column holds O and tags such as B-PER.
  [[nodiscard]] bool marks_entities(std::size_t column) const {
    return mostly([&](const Line& line) {
      const std::string_view field = column < line.fields.size() ? std::string_view(line.fields[column]) : "";
      return field == "O" || field.starts_with("B-") || field.starts_with("I-");
    });
  }

  /// The type of each of a column's tags such as B-PER.
  [[nodiscard]] std::multiset<std::string_view> entity_types(std::size_t column) const {
    std::multiset<std::string_view> types;
    for (const Line& line : lines) {
      const std::string_view field = column < line.fields.size() ? std::string_view(line.fields[column]) : "";
      if (field.starts_with("B-") || field.starts_with("I-")) types.insert(field.substr(2));
    }
    return types;
  }

  /// Whether lines with only spaces between their fields are a word each, and not prose of equal lengths.
  [[nodiscard]] bool has_word_on_each_line() const {
    const auto is_full = [&](const Line& line) { return line.fields.size() == columns; };
    const auto ends_in_capitals = [](const Line& line) {
      return std::ranges::all_of(line.fields.back(), [](unsigned char c) { return c < 'a'; });
    };
    return has_blank_line && std::ranges::all_of(lines, is_full) &&
           (columns == 1 || numbers_words() || marks_entities(columns - 1) || mostly(ends_in_capitals));
  }

  /// The line that names the columns, if there is one. A title may come before it. Where no `tags` are read,
  /// it may name the sentences' ids instead.
  [[nodiscard]] const Line* header(const Column& tokens, const std::optional<Column>& tags) const {
    constexpr std::size_t kMostLinesOfTitle = 8;
    for (const Line& line : std::span(lines).first(std::min(kMostLinesOfTitle, lines.size()))) {
      if (line.fields.size() != columns || !place_in_header(line.fields, tokens)) continue;
      if (place_in_header(line.fields, tags.value_or(Column{"tags"})) ||
          (!tags && place_of_sentence_id(line.fields)))
        return &line;
    }
    return nullptr;
  }

  std::vector<Line> lines;  ///< Those with words.
  std::size_t columns = 0;  ///< What most of them have.
  bool has_blank_line = false;
};

/// Whether a cell holds a whole sentence, or a list.
bool is_row_of_table(const Opening::Line& line) {
  return line.has_tabs && std::ranges::any_of(line.fields, [](const std::string& field) {
           return field.find(' ') != std::string::npos ||
                  (field.size() > 3 && (field.starts_with("[\"") || field.starts_with("['")));
         });
}

std::size_t choose_column(const fs::path& path, const Opening& opening, const Opening::Line* header,
                          const Column& column, std::size_t usual) {
  const std::optional<std::size_t> number = column_number_in(column.given);
  if (number && *number >= 1 && *number <= opening.columns) return *number - 1;
  if (!number && header != nullptr) return place_in_header(header->fields, column).value();
  if (column.given.empty()) return usual;
  throw InputError(
      "{}: data.columns.{} is {}, and this CoNLL file has no such column; give its number, from 1 to {}",
      path.string(), column.key, json_quote(column.given), opening.columns);
}

/// Whether `column` has the entities, and the `usual` one only those nested in them, as in GermEval.
bool has_outer_entities(const Opening& opening, std::size_t column, std::size_t usual) {
  const std::multiset<std::string_view> outer = opening.entity_types(column);
  const std::multiset<std::string_view> inner = opening.entity_types(usual);
  const auto is_shared = [&](std::string_view type) { return outer.contains(type); };
  return outer.size() > inner.size() && (inner.empty() || std::ranges::any_of(inner, is_shared));
}

/// Throws InputError if the tags seem to be in another column than the `usual` one.
void refuse_unusual_order(const fs::path& path, const Opening& opening, std::size_t usual) {
  const bool has_tags = opening.marks_entities(usual);
  for (std::size_t column = 0; column < opening.columns; ++column) {
    if (!opening.marks_entities(column) || (has_tags && !has_outer_entities(opening, column, usual)))
      continue;
    throw InputError(
        "{}: column {} looks like the tags, which are usually in column {}. Give the numbers of the columns "
        "in "
        "data.columns.tokens and data.columns.tags",
        path.string(), column + 1, usual + 1);
  }
}

}  // namespace

bool is_named_conll(const fs::path& path) {
  const std::string extension = extension_of(path);
  return std::ranges::any_of(std::array{".conll", ".iob", ".bio"},
                             [&](const char* start) { return extension.starts_with(start); });
}

Layout layout_of(const fs::path& path) {
  if (is_named_conll(path)) return Layout::kConll;
  if (is_parquet(path) || (is_named_table(path) && extension_of(path) != ".tsv")) return Layout::kTable;
  TextFile file(path);
  Opening opening(file);
  if (const Opening::Line* header = opening.header({"tokens"}, std::nullopt)) {
    opening.lines.erase(opening.lines.begin(), opening.lines.begin() + (header - opening.lines.data()) + 1);
  } else if (!opening.lines.empty() && opening.lines.front().has_tabs && !opening.has_blank_line &&
             !opening.marks_entities(opening.columns - 1) &&
             place_in_header(opening.lines.front().fields, {"", "text"})) {
    return Layout::kTable;  // However short its texts are.
  }
  if (opening.mostly(is_row_of_table) ||
      (!opening.lines.empty() && opening.lines.front().fields.front().starts_with("{\"")))
    return Layout::kTable;
  return opening.mostly(&Opening::Line::has_tabs) || opening.has_word_on_each_line() ? Layout::kConll
                                                                                     : Layout::kUnclear;
}

ConllReader::ConllReader(const fs::path& path, const Column& tokens, const std::optional<Column>& tags)
    : file_(path) {
  const Opening opening(file_);
  if (opening.lines.empty()) return;
  columns_ = opening.columns;
  has_tabs_ = opening.mostly(&Opening::Line::has_tabs);
  numbers_words_ = opening.numbers_words();
  const Opening::Line* header = opening.header(tokens, tags);
  if (header != nullptr) sentence_column_ = place_of_sentence_id(header->fields);
  word_column_ = choose_column(path, opening, header, tokens, numbers_words_ ? 1 : 0);
  if (tags) {
    const bool is_conllu = numbers_words_ && columns_ == kConlluColumns;
    tag_column_ = choose_column(path, opening, header, *tags, is_conllu ? kConlluPartOfSpeech : columns_ - 1);
  }
  if (tags && tags->given.empty() && header == nullptr)
    refuse_unusual_order(path, opening, tag_column_.value());
  if (tag_column_ == word_column_) {
    throw InputError(
        "{}:{}: there is no column of tags beside the words. CoNLL has a word and its tag on each line, "
        "with a tab or a space between them, and a table's name ends in .csv, .tsv, .jsonl or .parquet",
        path.string(), opening.lines.front().number);
  }
  while (header != nullptr && line_ < header->number) next_line();
}

std::optional<LabelledExample> ConllReader::next() {
  LabelledExample sentence;
  while (const std::optional<std::string> line = unread_ ? std::exchange(unread_, {}) : next_line()) {
    Fields fields = fields_of(*line);
    if (begins_sentence(fields) && !sentence.texts.empty()) {
      unread_ = line;
      break;
    }
    if (fields.empty() || fields.front() == kDocumentStart) {
      if (!sentence.texts.empty()) break;
    } else if (!sentence.texts.empty() || !is_comment(*line, fields.size())) {
      if (line->starts_with(" \t") && fields.size() + 1 == columns_)
        fields.insert(fields.begin(), " ");  // The word is a space.
      add_word(std::move(fields), sentence);
    }
  }
  if (sentence.texts.empty()) return std::nullopt;
  sentence.place.line = sentence.lines.front();
  return sentence;
}

bool ConllReader::begins_sentence(const std::vector<std::string>& fields) {
  if (!sentence_column_ || fields.size() != columns_) return false;
  return std::exchange(sentence_id_, fields[*sentence_column_]) != fields[*sentence_column_];
}

std::optional<std::string> ConllReader::next_line() {
  const std::string_view text = file_.peek(kMaxLineBytes + 1);
  if (text.empty()) return std::nullopt;
  ++line_;
  const std::string_view line = text.substr(0, text.find('\n'));
  if (line.size() > kMaxLineBytes) {
    throw InputError("{}:{}: the line is longer than the limit of {} bytes; CoNLL has one word on each line",
                     file_.path().string(), line_, format_count(kMaxLineBytes));
  }
  file_.skip(std::min(line.size() + 1, text.size()));
  return std::string(line);
}

// In tweets, "#" and hashtags are words too.
bool ConllReader::is_comment(std::string_view line, std::size_t columns) const {
  if (!line.starts_with('#')) return false;
  if (numbers_words_) return true;
  return line.starts_with("# ") && (columns != columns_ || (has_tabs_ && !has_inner_tab(line)) ||
                                    line.find(" = ") != std::string_view::npos || line.starts_with("# id "));
}

void ConllReader::add_word(std::vector<std::string> fields, LabelledExample& sentence) const {
  const auto refuse = [&](std::string_view problem) {
    throw InputError("{}:{}: {}", file_.path().string(), line_, problem);
  };
  if (fields.size() != columns_) {
    refuse(fmt::format(
        "the line has {} column{}, and the file's other lines have {}; {}", fields.size(),
        fields.size() == 1 ? "" : "s", columns_,
        fields.size() < columns_
            ? "give every word a tag, such as O, and remove any other text"
            : "if a word holds a space, put tabs between the columns, and remove any other text"));
  }
  // CoNLL-U also has lines for a contraction, as 1-2, and for a word that is left unsaid, as 1.1.
  if (numbers_words_ && columns_ == kConlluColumns && fields.front().find_first_of("-.") != std::string::npos)
    return;
  if (sentence.texts.size() == kMaxWords)
    refuse(
        fmt::format("the sentence has more than the limit of {} words; put a blank line after each sentence",
                    format_count(kMaxWords)));
  sentence.texts.push_back(std::move(fields[word_column_]));
  if (tag_column_) sentence.labels.push_back(std::move(fields[*tag_column_]));
  sentence.lines.push_back(line_);
}

}  // namespace dstrain::data
