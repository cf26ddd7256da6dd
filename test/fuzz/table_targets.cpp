// Tables in text files, and the lists that their cells spell.

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "data/squad/reader.h"
#include "data/table/table_reader.h"
#include "fuzz/targets.h"

namespace dstrain::fuzz {
namespace {

void read_cells(const fs::path& path) {
  const data::Column text{"text"};
  const data::Column tags{"tags"};
  data::TableReader reader(path, {text, tags});
  std::int64_t line = 0;
  while (const std::optional<data::Row> row = reader.next()) {
    DS_ASSERT(std::exchange(line, row->place().line) < row->place().line && reader.progress() >= 0);
    std::vector<std::string> cells = row->has(tags) ? row->labels(tags) : std::vector<std::string>();
    cells.push_back(row->text(text));
    std::ignore = nlohmann::json(cells).dump();  // Throws unless these are whole, valid characters.
  }
}

void run_csv(std::string_view input) { read_cells(as_file(input, "table.csv")); }

std::vector<std::string> csv_seeds() {
  return {"id,text,tags\r\n1,\"a, \"\"b\"\"\nc\",\"[\"\"O\"\", 1.0]\"\r\n2,a 5\" disk,O B-x\r\n",
          "sep=;\nTitle;;\n;;\nText ;Tags;\ncaf\u00e9;['a' \"b'\" '\\xe9\\U0001F600\\n'];\n",
          "text\ttags\n\"Hi\" he said\t[np.int64(1), None, True]\n\"open\tx\n", "text\none, two\n\n\"three\"",
          "tags, text\n\"[array(1, dtype=int32)]\", \"b, c\"\n"};
}

void run_question_rows(std::string_view input) {
  const data::SquadCorpus corpus =
      data::parse_squad({{as_file(input, "questions.csv")}}, data::Split::kTrain, {});
  for (const data::SquadQuestion& question : corpus.questions)
    DS_ASSERT(question.answer.value_or(data::TextRange{}).end <=
              std::ssize(corpus.contexts.at(question.context)));
}

std::vector<std::string> question_rows_seeds() {
  return {
      "id;context;question;answers\n"
      "a;one two;Which?;{'text': array(['two'], dtype=object), 'answer_start': array([4], dtype=int32)}\n"
      "b;one two;Why?;{'text': [], 'answer_start': ()}\n"
      "c;three;What?;[{\"text\": \"three\", \"answer_start\": 0}]\n",
      "question,context,answer,answer_start,is_impossible\nWhich?,one two,two,4.0,FALSE\n"};
}

}  // namespace

std::vector<Target> table_targets() {
  return {{"csv", run_csv, csv_seeds}, {"question_rows", run_question_rows, question_rows_seeds}};
}

}  // namespace dstrain::fuzz
