#include "data/squad_reader.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "data/json_file.h"
#include "data/unicode.h"

namespace dstrain::data {
namespace {

constexpr std::string_view kShape =
    R"(a SQuAD file is one object, {"data": [{"paragraphs": [{"context": "...", "qas": [{"id": "...", )"
    R"("question": "...", "answers": [{"text": "...", "answer_start": 0}]}]}]}]})";
constexpr std::string_view kBlank = " \t\r\n";

/// How far, in characters, an answer_start may be from the occurrence that it is taken to mean.
constexpr std::int64_t kMaxDrift = 3;

bool is_blank(std::string_view text) { return text.find_first_not_of(kBlank) == std::string_view::npos; }

/// One place in a text, in each of the units that annotation tools count in.
struct Offset {
  std::int64_t bytes = 0;
  std::int64_t code_points = 0;
  std::int64_t utf16_units = 0;
};

std::vector<Offset> occurrences(std::string_view context, std::string_view answer) {
  std::vector<Offset> found;
  Offset offset;
  for (std::size_t at = context.find(answer); at != std::string_view::npos;
       at = context.find(answer, at + 1)) {
    for (; std::cmp_less(offset.bytes, at); ++offset.bytes) {
      const auto byte = static_cast<unsigned char>(context[offset.bytes]);
      if ((byte & 0xC0U) == 0x80U) continue;
      ++offset.code_points;
      offset.utf16_units += byte >= 0xF0U ? 2 : 1;
    }
    found.push_back(offset);
  }
  return found;
}

struct Location {
  TextRange range;
  bool as_stated = false;
};

/// `answer` at code point `start`, if it differs only in its kinds of space. Annotation tools in browsers
/// turn a no-break space into a plain one, or the other way round.
std::optional<TextRange> match_but_for_spaces(std::string_view context, std::string_view answer,
                                              std::int64_t start) {
  const auto is_space = [](CodePoint c) { return utf8proc_category(c) == UTF8PROC_CATEGORY_ZS; };
  std::size_t begin = 0;
  for (; start > 0 && begin < context.size(); --start) next_code_point(context, begin);
  if (start != 0) return std::nullopt;
  std::size_t end = begin;
  for (std::size_t matched = 0; matched < answer.size();) {
    if (end == context.size()) return std::nullopt;
    const CodePoint wanted = next_code_point(answer, matched);
    const CodePoint found = next_code_point(context, end);
    if (found != wanted && !(is_space(found) && is_space(wanted))) return std::nullopt;
  }
  return TextRange{static_cast<std::int32_t>(begin), static_cast<std::int32_t>(end)};
}

/// Finds `answer` at code point `start`. Failing that, finds the only occurrence that `start` can mean: the
/// only one at all, the one at `start` in another unit, or the only one close by.
std::optional<Location> locate(std::string_view context, std::string_view answer, std::int64_t start) {
  if (is_blank(answer)) return std::nullopt;
  const std::size_t indent = answer.find_first_not_of(kBlank);
  answer = answer.substr(indent, answer.find_last_not_of(kBlank) + 1 - indent);
  start += static_cast<std::int64_t>(indent);

  if (const auto range = match_but_for_spaces(context, answer, start)) return Location{*range, true};
  const std::vector<Offset> all = occurrences(context, answer);
  const auto fits = [&](Offset at) {
    return all.size() == 1 || at.bytes == start || at.utf16_units == start ||
           std::abs(at.code_points - start) <= kMaxDrift;
  };
  if (std::ranges::count_if(all, fits) != 1) return std::nullopt;
  const auto begin = static_cast<std::int32_t>(std::ranges::find_if(all, fits)->bytes);
  return Location{{begin, begin + static_cast<std::int32_t>(answer.size())}, false};
}

/// Counts each kind of flaw in training questions, and remembers where it first occurred.
class Flaws {
 public:
  void add(std::string_view description, const JsonNode& question) {
    Flaw& flaw = flaws_[description];
    if (flaw.count++ == 0) flaw.first_place = question.place();
  }

  [[nodiscard]] std::vector<std::string> warnings() const {
    std::vector<std::string> lines;
    lines.reserve(flaws_.size());
    for (const auto& [description, flaw] : flaws_) {
      lines.push_back(fmt::format("training questions {}: {} (the first is {})", description,
                                  format_count(flaw.count), flaw.first_place));
    }
    return lines;
  }

 private:
  struct Flaw {
    std::int64_t count = 0;
    std::string first_place;
  };
  std::map<std::string_view, Flaw> flaws_;
};

bool is_impossible(const JsonNode& question) {
  const auto flag = question.find("is_impossible");
  return flag && flag->boolean();
}

class Parser {
 public:
  Parser(Split split, std::int64_t max_questions) : split_(split), max_questions_(max_questions) {}

  void add_file(SquadFile file) {
    const std::string source = file.path.string();
    const JsonNode root =
        JsonNode::parse(decode_text(std::move(file.bytes), source), source, std::string(kShape));
    std::vector<std::pair<JsonNode, std::vector<JsonNode>>> paragraphs;
    const auto version = root.find("version");
    bool version_2 = version && (version->name() == "v2.0" || version->name() == "2.0");
    bool has_questions = false;
    for (const JsonNode& article : root.at("data").elements()) {
      for (const JsonNode& paragraph : article.at("paragraphs").elements()) {
        std::vector<JsonNode> questions = paragraph.at("qas").elements();
        version_2 = version_2 || std::ranges::any_of(questions, is_impossible);
        has_questions = has_questions || !questions.empty();
        paragraphs.emplace_back(paragraph.at("context"), std::move(questions));
      }
    }
    if (!has_questions) throw InputError("{} holds no question; {}", root.at("data").place(), kShape);
    for (const auto& [context, questions] : paragraphs) add_paragraph(context.text(), questions, version_2);
  }

  SquadCorpus finish() && {
    corpus_.warnings = flaws_.warnings();
    if (corpus_.questions.empty()) {
      std::string causes;
      for (const std::string& warning : corpus_.warnings) causes += "\n  " + warning;
      throw InputError("{} has no usable question; correct these:{}", key_of(split_), causes);
    }
    return std::move(corpus_);
  }

 private:
  struct Answer {
    std::string text;
    std::int64_t start = 0;
  };

  void add_paragraph(const std::string& context, const std::vector<JsonNode>& questions, bool version_2) {
    const std::size_t question_count = corpus_.questions.size();
    for (const JsonNode& node : questions) {
      SquadQuestion question{.reference = {.id = node.at("id").name(), .version_2 = version_2},
                             .text = node.at("question").text(),
                             .context = std::ssize(corpus_.contexts)};
      const std::vector<Answer> answers = read_answers(node);
      if (std::ssize(corpus_.questions) >= max_questions_) continue;
      for (const Answer& answer : answers) question.reference.answers.push_back(answer.text);
      if (split_ == Split::kEval) {
        check_scorable(question.reference, node);
      } else if (!label(question, answers, context, node)) {
        continue;
      }
      check_id(question.reference.id, node);
      corpus_.questions.push_back(std::move(question));
    }
    if (corpus_.questions.size() > question_count) corpus_.contexts.push_back(context);
  }

  [[nodiscard]] std::vector<Answer> read_answers(const JsonNode& question) const {
    std::vector<Answer> answers;
    if (is_impossible(question) && !question.find("answers")) return answers;
    for (const JsonNode& answer : question.at("answers").elements()) {
      // Scoring compares texts, so evaluation data needs no offsets.
      answers.push_back(
          {answer.at("text").text(), split_ == Split::kTrain ? answer.at("answer_start").integer() : 0});
    }
    return answers;
  }

  static void check_scorable(const Reference& reference, const JsonNode& node) {
    if (!reference.answers.empty() || reference.version_2) return;
    throw InputError(
        "{}.answers is empty, so the question cannot be scored; give its answer, or set \"is_impossible\": "
        "true if it has none",
        node.place());
  }

  void check_id(const std::string& id, const JsonNode& node) {
    const auto [earlier, is_new] = places_.try_emplace(id, node.place());
    if (is_new) return;
    if (split_ == Split::kEval) {
      throw InputError("{}.id is {}, as at {}; predictions are keyed by id, so give each question its own",
                       node.place(), json_quote(id), earlier->second);
    }
    flaws_.add("kept although an earlier one has the same id", node);
  }

  /// Sets the span that `question` is to learn. Returns false if the question must be left out.
  bool label(SquadQuestion& question, const std::vector<Answer>& answers, std::string_view context,
             const JsonNode& node) {
    const auto leave_out = [&](std::string_view description) {
      flaws_.add(description, node);
      return false;
    };
    if (is_blank(question.text) || is_blank(context))
      return leave_out("left out for an empty question or context");
    if (is_impossible(node)) return true;
    if (answers.empty()) {
      if (question.reference.version_2 && !node.find("is_impossible")) return true;
      return leave_out("left out for having no answer, though not marked is_impossible");
    }
    std::optional<Location> best;
    for (const Answer& answer : answers) {
      const std::optional<Location> location = locate(context, answer.text, answer.start);
      if (location && (!best || (location->as_stated && !best->as_stated))) best = location;
    }
    if (!best)
      return leave_out("left out because the answer is not at answer_start and has no other sure place");
    if (!best->as_stated) flaws_.add("whose answer_start was wrong and has been corrected", node);
    question.answer = best->range;
    return true;
  }

  Split split_;
  std::int64_t max_questions_;
  SquadCorpus corpus_;
  Flaws flaws_;
  std::unordered_map<std::string, std::string> places_;  ///< Of each id.
};

}  // namespace

SquadCorpus parse_squad(std::vector<SquadFile> files, Split split,
                        std::optional<std::int64_t> max_questions) {
  Parser parser(split, max_questions.value_or(std::numeric_limits<std::int64_t>::max()));
  for (SquadFile& file : files) parser.add_file(std::move(file));
  return std::move(parser).finish();
}

}  // namespace dstrain::data
