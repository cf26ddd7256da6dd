#include "config/parser.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "base/error.h"
#include "config/fixture.h"

namespace dstrain::config {
namespace {

using Json = nlohmann::ordered_json;

Node parse(std::string_view text) {
  Report report;
  Node root = parse_config(text, "f.json", report);
  report.throw_errors();
  return root;
}

std::string syntax_error(const std::string& text) {
  return test::input_error_of([&] { parse(text); });
}

std::string random_text(std::mt19937_64& random) {
  static const std::vector<std::string> kPieces = {"a",  "Z",  " ",  "\"", "'",    "\\", "/",  "//",
                                                   "/*", "#",  ",",  ":",  "{",    "]",  "\n", "\t",
                                                   "é",  "中", "😀", "1",  "\x01", "'''"};
  std::string text;
  for (auto count = random() % 6; count > 0; --count) text += kPieces[random() % kPieces.size()];
  return text;
}

Json random_json(std::mt19937_64& random, int depth) {
  const auto kind = depth == 0 ? 6 : random() % (depth < 4 ? 7 : 5);
  if (kind == 0) return nullptr;
  if (kind == 1) return random() % 2 == 0;
  if (kind == 2) return static_cast<std::int64_t>(random()) >> (random() % 64);
  if (kind == 3)
    return std::ldexp(static_cast<double>(random()) - 9e18, static_cast<int>(random() % 400) - 260);
  if (kind == 4) return random_text(random);
  Json json = kind == 5 ? Json::array() : Json::object();
  for (auto count = random() % 5; count > 0; --count) {
    if (json.is_array()) {
      json.push_back(random_json(random, depth + 1));
    } else {
      json[random_text(random)] = random_json(random, depth + 1);
    }
  }
  return json;
}

TEST_CASE("any JSON object parses to what nlohmann/json holds") {
  std::mt19937_64 random(1);
  for (int round = 0; round < 2000; ++round) {
    const Json expected = random_json(random, 0);
    const std::string text = expected.dump(round % 3 - 1, ' ', /*ensure_ascii=*/round % 2 == 0);
    CAPTURE(text);
    const Node parsed = parse(text);
    REQUIRE((Json::parse(to_line(parsed)) == expected));
    REQUIRE((Json::parse(to_lines(parsed)) == expected));
  }
}

TEST_CASE("damaged text is parsed or refused with its place, and a truncated object is always refused") {
  std::mt19937_64 random(2);
  const std::string_view noise = "{}[],:\"'\\/*#\n\r -.e0";
  for (int round = 0; round < 3000; ++round) {
    std::string text = random_json(random, 0).dump(1, ' ', /*ensure_ascii=*/true);
    CAPTURE(text);
    REQUIRE(syntax_error(text.substr(0, random() % text.size())).find("f.json:") != std::string::npos);
    for (int edit = 0; edit < 3; ++edit) text[random() % text.size()] = noise[random() % noise.size()];
    try {
      const std::string strict = to_line(parse(text));
      REQUIRE(Json::accept(strict));
    } catch (const InputError& error) {
      REQUIRE(test::contains(error.what(), "f.json:"));
    }
  }
}

TEST_CASE("Hjson's leniency reads like the strict form") {
  const std::string expected = R"({"a": 1, "b": [true, "x y"], "c": {"d": null}})";
  for (const char* text : {
           R"({"a": 1, "b": [true, "x y",], "c": {"d": null,},})",
           "// one\n{\"a\": 1 # two\n\"b\": [true /* three\n */ \"x y\"]\n\"c\": {\"d\": null}} // four",
           "{a: 1, 'b': [true, 'x y'], c : {d: null}}",
           "a: 1.0\r\nb: [\r\n true\r\n x y \r\n]\r\nc: {d: null}",
       }) {
    CHECK(to_line(parse(text)) == expected);
  }
}

TEST_CASE("a bare value that is no JSON literal is a string to the end of the line") {
  for (const std::string value :
       {"True,", ".5", "1.", "+1", "01", "NaN", "1e999", "http://host # no comment"}) {
    CHECK(to_line(parse("a: " + value + "\n")) == R"({"a": ")" + value + "\"}");
  }
  CHECK_CONTAINS(joined(settings_of("train: {\noutput_dir: out,\n}").warnings()), R"(output_dir is "out,")");
  CHECK_CONTAINS(syntax_error("{model: {name: bert}}"), "put it in quotes");
}

TEST_CASE("a string in triple quotes loses its indent and its outer line breaks") {
  CHECK(to_line(parse("a: '''C:\\it's''', b: 1")) == R"({"a": "C:\\it's", "b": 1})");
  CHECK(to_line(parse("a:\r\n  ''' \r\n  one\r\n\r\n   two\r\n  '''")) == R"({"a": "one\n\n two"})");
  CHECK_CONTAINS(syntax_error("a: '''x''"), "never closed");
}

TEST_CASE("each key knows its line, whatever ends the lines") {
  for (const std::string end : {"\n", "\r\n", "\r"}) {
    const Node root = parse(fmt::format("{{{0}/*{0}*/ a: {{{0}{0}b:{0}1}}}}", end));
    CHECK(root.find_path("a")->place == "f.json:3");
    CHECK(root.find_path("a.b")->place == "f.json:5");
  }
}

TEST_CASE("a syntax error names its line and cause") {
  CHECK_CONTAINS(syntax_error("{\n\"a\": 1,,\n}"), "f.json:2: expected a key");
  CHECK_CONTAINS(syntax_error("{\"a\": [1,,2]}"), "expected a value for a");
  CHECK_CONTAINS(syntax_error("{}\n}"), "f.json:2: \"}\" follows the config's closing brace");
  CHECK_CONTAINS(syntax_error("{\n\"a\": {\n\"b\": 1\n"), "the } that closes line 2");
  CHECK_CONTAINS(syntax_error("{\"a\": \"x\n}"), "f.json:1: a string lacks its closing");
  CHECK_CONTAINS(syntax_error(R"({"a": "C:\data"})"), "backslash");
  CHECK_CONTAINS(syntax_error("{\"a\" = 1}"), "expected a colon");
  CHECK_CONTAINS(syntax_error("{} /* x"), "never closed");
  CHECK_CONTAINS(syntax_error(" // nothing\n"), "empty");
  CHECK_CONTAINS(syntax_error("[1]"), "not a list");
}

TEST_CASE("size, nesting and the number of keys are limited") {
  const auto nested = [](int depth) {
    return "{a:" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  CHECK_NOTHROW(parse(nested(kMaxNesting)));
  CHECK_CONTAINS(syntax_error(nested(kMaxNesting + 1)), "limit of 32");
  CHECK_CONTAINS(error_of("{}", {"a=" + std::string(50000, '[') + std::string(50000, ']')}), "limit of 32");
  CHECK_CONTAINS(error_of("{}" + std::string(kMaxFileBytes, ' ')), "larger than the limit");
  std::string keys;
  for (int i = 0; i <= kMaxKeys; ++i) keys += "k" + std::to_string(i) + ": 0\n";
  CHECK_CONTAINS(syntax_error(keys), "limit of 2000");
}

TEST_CASE("a byte-order mark and UTF-16 read like plain UTF-8") {
  const std::string text = "{\r\n\"train_batch_size\": 7\r\n}";
  std::string utf16 = "\xFF\xFE";
  for (const char c : text) utf16 += {c, '\0'};
  CHECK(config_of("\xEF\xBB\xBF" + text).batch.global == 7);
  CHECK(config_of(utf16).batch.global == 7);
}

}  // namespace
}  // namespace dstrain::config
