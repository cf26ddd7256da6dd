// SQuAD's own JSON.

#include <span>
#include <utility>

#include "base/error.h"
#include "base/json_file.h"
#include "base/text.h"
#include "data/squad/given_questions.h"

namespace dstrain::data {
namespace {

constexpr std::string_view kShape =
    R"(a SQuAD file is one object, {"data": [{"paragraphs": [{"context": "...", "qas": [{"id": "...", )"
    R"("question": "...", "answers": [{"text": "...", "answer_start": 0}]}]}]}]})";

GivenQuestion read_question(const JsonNode& node, std::optional<Split> split) {
  GivenQuestion question{.id = split || node.find("id") ? node.at("id").name() : "",
                         .text = node.at("question").text(),
                         .place = node.place()};
  if (!split) return question;
  if (const std::optional<JsonNode> flag = node.find("is_impossible"))
    question.is_impossible = flag->boolean();
  const bool has_none = question.is_impossible == true;
  if (has_none && !node.find("answers")) return question;
  for (const JsonNode& answer : node.at("answers").elements()) {
    if (has_none && !answer.find("text")) continue;  // Annotation tools leave an empty answer there.
    GivenAnswer& read = question.answers.emplace_back(GivenAnswer{answer.at("text").text()});
    // Scoring compares texts, so evaluation data needs no offsets.
    if (split == Split::kEval || has_none) continue;
    const JsonNode start = answer.at("answer_start");
    if (answer.find("answer_start")) read.start = start.integer();
  }
  return question;
}

}  // namespace

void read_articles(SquadFile file, std::optional<Split> split, GivenQuestions& given) {
  const std::string source = file.path.string();
  const JsonNode root =
      JsonNode::parse(decode_text(std::move(file.bytes), source), source, std::string(kShape));
  const std::size_t first = given.questions.size();
  const std::optional<JsonNode> version = root.find("version");
  bool version_2 = version && (version->name() == "v2.0" || version->name() == "2.0");
  for (const JsonNode& article : root.at("data").elements()) {
    for (const JsonNode& paragraph : article.at("paragraphs").elements()) {
      for (const JsonNode& node : paragraph.at("qas").elements()) {
        GivenQuestion& question = given.questions.emplace_back(read_question(node, split));
        question.context = std::ssize(given.contexts);
        version_2 = version_2 || question.is_impossible == true;
      }
      given.contexts.push_back(paragraph.at("context").text());
    }
  }
  if (given.questions.size() == first)
    throw InputError("{} holds no question; {}", root.at("data").place(), kShape);
  for (GivenQuestion& question : std::span(given.questions).subspan(first)) question.version_2 = version_2;
}

}  // namespace dstrain::data
