#include "data/squad/reader.h"

#include <fmt/format.h>

#include <cmath>

#include "data/fixture.h"
#include "support/support.h"

namespace dstrain::data {
namespace {

using test::input_error_of;
using test::ScratchFolder;

std::string squad_json(std::string_view context, std::string_view questions) {
  return fmt::format(R"({{"data": [{{"paragraphs": [{{"context": "{}", "qas": [{}]}}]}}]}})", context,
                     questions);
}

std::string question(std::string_view id, std::string_view answer, int start) {
  return fmt::format(
      R"({{"id": "{}", "question": "Why?", "answers": [{{"text": "{}", "answer_start": {}}}]}})", id, answer,
      start);
}

SquadCorpus parse(const std::string& json, Split split = Split::kTrain) {
  return parse_squad({{"f.json", json}}, split, {});
}

std::string error_of(const std::string& json, Split split = Split::kTrain) {
  return input_error_of([&] { parse(json, split); });
}

TEST_CASE("a file that is not whole JSON is refused with its line and byte") {
  CHECK_CONTAINS(error_of(" \n"), "f.json:1: the file is empty");
  CHECK_CONTAINS(error_of("{\"data\":\n[{\"par"),
                 "f.json:2: the file is truncated: its JSON breaks off at byte 15");
  CHECK_CONTAINS(error_of("{\"data\":\n\n[}"), "f.json:3: not valid JSON at byte 11");
  CHECK_CONTAINS(error_of("{}\n{}\n"), "f.json:2: not valid JSON at byte 3");
  CHECK_CONTAINS(error_of("{\"data\": \"\xE9\"}"), "f.json:1: byte 10 (0xE9) is not UTF-8");
  CHECK_CONTAINS(error_of("[1e999]"), "f.json: number overflow");
  CHECK_CONTAINS(error_of(std::string(100'000, '[')), "deeper than the limit of 64");
  const std::string whole = squad_json("a b", question("q", "b", 2));
  for (std::size_t size = 1; size < whole.size(); ++size)
    CHECK_CONTAINS(error_of(whole.substr(0, size)), "truncated");
}

TEST_CASE("a file of the wrong shape is refused with the place") {
  CHECK_CONTAINS(error_of("[]"), "f.json: the top level is a list, where an object is needed");
  CHECK_CONTAINS(error_of("{}"), "f.json: data is missing");
  CHECK_CONTAINS(error_of(R"({"data": []})"), "f.json: data holds no question");
  CHECK_CONTAINS(error_of(R"({"data": [{"paragraphs": []}, {"paragraphs": 3}]})"),
                 "data[1].paragraphs is 3, where a list is needed");
  CHECK_CONTAINS(error_of(squad_json("a", question("q", "a", 0) + R"(, {"id": "r", "question": "Why?"})")),
                 "f.json: data[0].paragraphs[0].qas[1].answers is missing");
  CHECK_CONTAINS(error_of(squad_json(
                     "a", R"({"id": 1, "question": "?", "answers": [{"text": "a", "answer_start": 0.5}]})")),
                 "qas[0].answers[0].answer_start is 0.5, where a whole number is needed");
}

TEST_CASE("a byte-order mark, UTF-16 and brackets inside strings read like a clean file") {
  const std::string context = "\\\"" + std::string(100, '[') + " b";
  const std::string clean = squad_json(context, question("q", "b", 102));
  std::string utf16 = "\xFF\xFE";
  for (const char c : clean) utf16 += {c, '\0'};
  for (const std::string& json : {clean, "\xEF\xBB\xBF" + clean + "\r\n", utf16}) {
    const SquadCorpus corpus = parse(json);
    CHECK(corpus.questions.at(0).answer.value_or(TextRange{}).begin == 102);
    CHECK(corpus.warnings.empty());
  }
}

TEST_CASE("an answer_start that was saved as a string or a float is read as its number") {
  const auto with_start = [](std::string_view start) {
    return squad_json("b b", fmt::format(R"({{"id": 1, "question": "?", "answers": [{{"text": "b", )"
                                         R"("answer_start": {}}}]}})",
                                         start));
  };
  for (const char* start : {"2", "2.0", R"("2")"}) {
    CHECK(parse(with_start(start)).questions.at(0).answer.value_or(TextRange{}).begin == 2);
  }
  CHECK_CONTAINS(error_of(with_start(R"("2nd")")),
                 "answer_start is a string, where a whole number is needed");
}

TEST_CASE("missing data names the command that downloads it") {
  const auto error = [](const std::string& path) {
    return input_error_of([&] { test::files_of({path}, kSquadFormat); });
  };
  const ScratchFolder folder;
  const fs::path previous = fs::current_path();
  fs::current_path(folder.path());
  CHECK_CONTAINS(error("data/squad/train-v1.1.json"), "fetch it with `scripts/download squad`");
  CHECK_CONTAINS(error("./data/squad/dev-v2.0.json"), "fetch it with `scripts/download squad2`");
  CHECK_CONTAINS(error("my $data/squad/dev-v1.1.json"), "`scripts/download squad --dir 'my $data/squad'`");
  CHECK_CONTAINS(error("dev-v1.1.json"), "`scripts/download squad --dir .`");
  CHECK_CONTAINS(error("mine.json"), "data.train: mine.json does not exist; correct the path");
  CHECK_CONTAINS(error("."), "has no .json or .json.gz file");
  folder.write("mine.json.gz", "");
  CHECK_CONTAINS(error("mine.json"), "mine.json.gz does");
  fs::current_path(previous);
}

TEST_CASE("a folder gives its JSON files in order of name, and never dev files for training") {
  const ScratchFolder folder;
  const auto names = [&](Split split) {
    std::string list;
    for (const DataFile& file : test::files_of({folder.path()}, kSquadFormat, split)) {
      list += file.path.filename().string() + " ";
    }
    return list;
  };
  for (const char* name : {"train-b.json.gz", "train-a.json", "extra.json", "._train-a.json", "notes.txt"}) {
    folder.write(name, "{}");
  }
  CHECK(names(Split::kTrain) == "extra.json train-a.json train-b.json.gz ");
  folder.write("dev.json", "{}");
  folder.write("predictions/dev-best.json", "{}");
  CHECK(names(Split::kTrain) == "extra.json train-a.json train-b.json.gz ");
  CHECK(names(Split::kEval) == "dev.json ");
}

TEST_CASE("a workbook or an archive is called what it is, with the way to a file that is read") {
  const ScratchFolder folder;
  const auto error = [](const fs::path& path) {
    return input_error_of([&] { read_squad_files(test::files_of({path}, kSquadFormat)); });
  };
  CHECK_CONTAINS(error(folder.write("squad.xlsx", "PK\x03\x04...")), R"(save its sheet as "CSV UTF-8")");
  CHECK_CONTAINS(error(folder.write("squad.zip", "PK\x03\x04...")), "`unzip`");
}

TEST_CASE("a wrong answer_start is corrected only when one place is sure, and is reported") {
  // "cat" is at code points 6 and 26, UTF-16 units 11 and 31, and bytes 21 and 41.
  const std::string context = "😀😀😀😀😀 cat and dog and one cat";
  const auto outcome = [&](std::string_view answer, int start) {
    const SquadCorpus corpus =
        parse(squad_json(context, question("sound", "dog", 14) + "," + question("q", answer, start)));
    const int begin =
        corpus.questions.size() == 2 ? corpus.questions[1].answer.value_or(TextRange{}).begin : -1;
    return fmt::format("{} {}", begin, corpus.warnings.empty() ? "silent" : corpus.warnings[0]);
  };
  CHECK(outcome("cat", 6) == "21 silent");
  CHECK(outcome(" cat", 25) == "41 silent");
  const std::string corrected =
      "training questions whose answer_start was wrong and has been corrected: 1 (the first is f.json: "
      "data[0].paragraphs[0].qas[1])";
  CHECK(outcome("cat", 27) == "41 " + corrected);
  CHECK(outcome("cat", 11) == "21 " + corrected);
  CHECK(outcome("cat", 41) == "41 " + corrected);
  CHECK(outcome("dog", -1) == "29 " + corrected);
  CHECK_CONTAINS(outcome("cat", 16), "-1 training questions left out because");
  CHECK_CONTAINS(outcome("cow", 6), "-1 training questions left out because");
  CHECK_CONTAINS(outcome("", 6), "-1 training questions left out because");
  CHECK_CONTAINS(error_of(squad_json(context, question("q", "cow", 0))), "data.train has no usable question");
}

TEST_CASE("an answer may have other kinds of space than its context") {
  for (const auto& [context, answer, end] :
       {std::tuple("a New\u00A0York b", "New York", 11), {"a New York", "New\u202FYork", 10}}) {
    const SquadCorpus corpus = parse(squad_json(context, question("q", answer, 2)));
    CHECK(corpus.questions[0].answer.value_or(TextRange{}).end == end);
    CHECK(corpus.warnings.empty());
  }
  CHECK_CONTAINS(error_of(squad_json("a New-York", question("q", "New York", 2))), "no usable question");
}

TEST_CASE("an answer is found however its tool counted the line ends") {
  const auto answer_in = [](std::string_view context, std::string_view answer, int start) {
    const SquadCorpus corpus = parse(squad_json(context, question("q", answer, start)));
    const TextRange range = corpus.questions.at(0).answer.value_or(TextRange{});
    return std::tuple(range.begin, range.end, corpus.recounted_line_ends);
  };
  const std::string_view crlf = R"(cat\r\n\r\n\r\n\r\n\r\n\r\nthe cat\r\nsat down)";
  CHECK(answer_in(crlf, "cat", 19) == std::tuple(19, 22, false));
  CHECK(answer_in(crlf, "cat", 13) == std::tuple(19, 22, true));
  CHECK(answer_in(crlf, "down", 21) == std::tuple(28, 32, false));  // The only one, however it is counted.
  for (const int start : {13, 19}) CHECK(answer_in(crlf, R"(cat\nsat)", start) == std::tuple(19, 27, true));
  CHECK(answer_in(crlf, R"(cat\r\nsat)", 13) == std::tuple(19, 27, false));
  CHECK(answer_in(R"(cat\n\n\n\n\n\nthe cat\nsat)", "cat", 19) == std::tuple(13, 16, true));
}

TEST_CASE("an answer_start may be null, where there is no answer or only one place for it") {
  const auto with = [](std::string_view answers, bool impossible) {
    return fmt::format(R"({{"id": 1, "question": "?", "answers": {}, "is_impossible": {}}})", answers,
                       impossible);
  };
  for (const char* answers : {R"([{"text": "", "answer_start": null}])", R"([{"text": null}])", "null"}) {
    for (const Split split : {Split::kTrain, Split::kEval})
      CHECK_FALSE(parse(squad_json("a b", with(answers, true)), split).questions.at(0).answer.has_value());
  }
  const std::string unplaced = with(R"([{"text": "b", "answer_start": null}])", false);
  CHECK(parse(squad_json("a b", unplaced)).questions.at(0).answer == TextRange{2, 3});
  CHECK_CONTAINS(error_of(squad_json("b and b", unplaced)), "no usable question");
}

TEST_CASE("training leaves out what it cannot learn from, and evaluation leaves out nothing") {
  const std::string json =
      squad_json("a b", question("q", "b", 2) + "," + question("r", "c", 0) +
                            R"(, {"id": 7, "question": " ", "answers": [{"text": "a", "answer_start": 0}]})");
  CHECK(parse(json).questions.size() == 1);
  CHECK(parse(json).warnings.size() == 2);
  const SquadCorpus evaluation = parse(json, Split::kEval);
  REQUIRE(evaluation.questions.size() == 3);
  CHECK(evaluation.questions[2].reference.id == "7");
  CHECK(parse_squad({{"f.json", json}}, Split::kEval, {.max_examples = 2}).questions.size() == 2);
}

TEST_CASE("a repeated id is reported in training and refused in evaluation") {
  const std::string json = squad_json("a b", question("q", "a", 0) + "," + question("q", "b", 2));
  CHECK(parse(json).questions.size() == 2);
  CHECK_CONTAINS(parse(json).warnings.at(0), "same id: 1");
  CHECK_CONTAINS(error_of(json, Split::kEval),
                 "qas[1].id is \"q\", as at f.json: data[0].paragraphs[0].qas[0]");
}

TEST_CASE("a question is unanswerable only in a file that says it is SQuAD 2.0") {
  const std::string bare = question("q", "a", 0) + R"(, {"id": "r", "question": "Why?", "answers": []})";
  CHECK(parse(squad_json("a", bare)).questions.size() == 1);
  CHECK_CONTAINS(error_of(squad_json("a", bare), Split::kEval), "qas[1].answers is empty");
  for (const std::string& json :
       {squad_json("a", bare).insert(1, R"("version": "v2.0",)"),
        squad_json("a", bare + R"(, {"id": "s", "question": "?", "is_impossible": true})")}) {
    const SquadCorpus corpus = parse(json);
    CHECK(corpus.questions.at(0).reference.version_2);
    CHECK_FALSE(corpus.questions.at(1).answer.has_value());
  }
}

TEST_CASE("the two versions' scripts disagree on answers that normalise to nothing") {
  const auto score = [](bool version_2) {
    return score_predictions(std::vector<Reference>{{"q", {"the", "cat"}, version_2}}, {{"q", ""}});
  };
  CHECK(score(false).exact_match == 100);
  CHECK(score(false).f1 == 0);
  CHECK(score(true).exact_match == 0);
}

TEST_CASE("predictions survive their file, and a wrong file is refused") {
  const ScratchFolder folder;
  const fs::path path = folder.path() / "predictions.json";
  const Predictions predictions{{"a\"", "line\nbreak \\ 中"}, {"b", ""}};
  write_predictions(path, predictions);
  CHECK(read_predictions(path) == predictions);
  const auto error = [&] {
    return input_error_of([&] { score_predictions_file(path, {.data = {.eval = {"synthetic"}}}); });
  };
  CHECK_CONTAINS(error(), "predictions.json answers none of the 200 questions");
  folder.write("predictions.json", R"({"q": ["a"]})");
  CHECK_CONTAINS(error(), "predictions.json: \"q\" is a list, where a string is needed");
}

TEST_CASE("published predictions get their published scores" * doctest::skip(!test::real_data())) {
  const fs::path folder = test::real_data().value_or("") / "squad";
  const config::Config options{.data = {.eval = {folder / "dev-v1.1.rebuilt.json.gz"}}};
  const SquadScore bert = score_predictions_file(folder / "predictions/dev-v1.1.bert-ensemble.json", options);
  CHECK(bert.count == 10'570);
  CHECK(std::lround(1000 * bert.exact_match) == 86'206);
  CHECK(std::lround(1000 * bert.f1) == 92'196);
  const SquadScore baseline =
      score_predictions_file(folder / "predictions/dev-v1.1.logistic-regression.json", options);
  CHECK(baseline.missing == 13);
  CHECK(std::lround(1000 * baseline.exact_match) == 40'142);
  CHECK(std::lround(1000 * baseline.f1) == 50'982);
}

}  // namespace
}  // namespace dstrain::data
