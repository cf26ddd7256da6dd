// SQuAD as a table: a question, its context and its answers in each row.

#include <algorithm>
#include <array>
#include <charconv>
#include <span>

#include "base/error.h"
#include "base/json_file.h"
#include "base/text.h"
#include "data/squad/given_questions.h"
#include "data/table/literal.h"
#include "data/table/table_reader.h"
#include "jinja/printing.h"

namespace dstrain::data {
namespace {

/// Reads a row's answers: {"text": [...], "answer_start": [...]} as on the hub, a list of such pairs as in
/// SQuAD's own JSON, or only texts, whose starts may have a column of their own.
class AnswerCell {
 public:
  AnswerCell(const Row& row, const Column& column, Split split) : row_(row), column_(column), split_(split) {}

  void read(GivenQuestion& question) const {
    jinja::Value cell = unpacked(row_.at(column_));
    // An answer may look like a list, as [1] does.
    if (cell.list() != nullptr && std::ranges::any_of(cell.list()->items, &jinja::Value::is_number))
      cell = row_.at(column_);
    const jinja::Items items = items_of(&cell);
    if (!items.empty() && items.front().dict() != nullptr) {
      for (const jinja::Value& item : items) add_dict(item, question);
    } else {
      add(items, starts_in_column(), question);
    }
    // An empty list says that there is no answer. An empty cell only lacks one.
    if (question.answers.empty() && (cell.list() != nullptr || cell.dict() != nullptr))
      question.is_impossible = true;
  }

 private:
  static jinja::Items items_of(const jinja::Value* value) {
    if (value == nullptr || value->is<jinja::None>()) return {};
    return value->list() != nullptr ? value->list()->items : jinja::Items{*value};
  }

  [[nodiscard]] jinja::Items starts_in_column() const {
    for (const Column& column : {Column{"answer_start"}, Column{"answers.answer_start"}}) {
      if (!row_.has(column)) continue;
      const jinja::Value starts = unpacked(row_.at(column));
      return items_of(&starts);
    }
    return {};
  }

  void add_dict(const jinja::Value& dict, GivenQuestion& question) const {
    const jinja::Value* texts =
        dict.dict() != nullptr ? jinja::find_entry(dict.dict()->entries, "text") : nullptr;
    if (texts == nullptr) refuse_shape();
    add(items_of(texts), items_of(jinja::find_entry(dict.dict()->entries, "answer_start")), question);
  }

  void add(const jinja::Items& texts, const jinja::Items& starts, GivenQuestion& question) const {
    for (std::size_t i = 0; i < texts.size(); ++i) {
      if (texts[i].text() == nullptr && !texts[i].is_number()) refuse_shape();
      const std::string text(jinja::printed(texts[i]).text()->bytes());
      if (text.starts_with("{'") || text.starts_with("{\"")) refuse_shape();
      if (trimmed(text).empty()) continue;
      question.answers.push_back(
          {text, i < starts.size() && split_ == Split::kTrain ? start_of(starts[i]) : std::nullopt});
    }
  }

  [[nodiscard]] std::optional<std::int64_t> start_of(const jinja::Value& given) const {
    const jinja::Value printed = jinja::printed(given);
    std::string_view text = trimmed(printed.text()->bytes());
    if (given.is<jinja::None>() || text.empty()) return std::nullopt;
    if (text.ends_with(".0")) text.remove_suffix(2);
    std::int64_t start = 0;
    if (const auto [end, error] = std::from_chars(text.begin(), text.end(), start);
        end == text.end() && error == std::errc())
      return start;
    throw InputError("{}: answer_start is not a whole number; correct it, or leave it empty",
                     row_.describe_place());
  }

  [[noreturn]] void refuse_shape() const {
    row_.refuse(column_, R"(must hold an answer's text, or {"text": ["..."], "answer_start": [0]})");
  }

  const Row& row_;
  const Column& column_;
  Split split_;
};

}  // namespace

bool has_question_rows(const SquadFile& file, const SquadColumns& columns) {
  if (is_parquet(file.path) || (is_named_table(file.path) && extension_of(file.path) != ".json")) return true;
  std::string head = ascii_lower(std::string_view(file.bytes).substr(0, std::size_t{1} << 16U));
  std::erase(head, '\0');  // Of UTF-16.
  const auto names = [&](std::string_view key) {
    return head.find(json_quote(ascii_lower(key))) != std::string::npos;
  };
  return !names("paragraphs") && !names("qas") &&
         (names(columns.question.names().front()) || names(columns.context.names().front()));
}

void read_question_rows(const fs::path& file, const SquadColumns& columns, Split split,
                        GivenQuestions& given) {
  const Column id{"id"};
  const Column impossible{"is_impossible"};
  const std::size_t first = given.questions.size();
  bool version_2 = false;
  TableReader reader(file, {columns.question, columns.context, columns.answers});
  while (const std::optional<Row> row = reader.next()) {
    GivenQuestion question{.id = row->has(id) ? row->label(id) : "",
                           .text = row->text(columns.question),
                           .place = row->describe_place(),
                           .is_row = true};
    if (question.id.empty()) question.id = std::to_string(given.questions.size() + 1);
    if (std::string context = row->text(columns.context);
        given.contexts.empty() || context != given.contexts.back())
      given.contexts.push_back(std::move(context));
    question.context = std::ssize(given.contexts) - 1;
    AnswerCell(*row, columns.answers, split).read(question);
    if (const std::string flag = row->has(impossible) ? row->label(impossible) : ""; !flag.empty())
      question.is_impossible = is_same_name(flag, "true") || flag == "1";
    version_2 = version_2 || question.is_impossible == true;
    given.questions.push_back(std::move(question));
  }
  if (given.questions.size() == first)
    throw InputError("{} holds no question; name a file that has some", file.string());
  for (GivenQuestion& question : std::span(given.questions).subspan(first)) {
    question.version_2 = version_2;
    if (!question.is_impossible) question.is_impossible = false;
  }
  reader.replacements().warn(key_of(split), std::array{DataFile{file}});
}

}  // namespace dstrain::data
