#include "data/squad/reader.h"

#include <map>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/json_file.h"
#include "base/log.h"
#include "base/unicode.h"
#include "base/units.h"
#include "data/splits/hold_out.h"
#include "data/splits/splits.h"
#include "data/squad/given_questions.h"
#include "data/squad/synthetic.h"
#include "data/table/formats.h"

namespace dstrain::data {
namespace {

bool is_blank(std::string_view text) { return text.find_first_not_of(kBlanks) == std::string_view::npos; }

/// Counts each kind of flaw in training questions, and remembers where it first occurred.
class Flaws {
 public:
  void add(std::string_view description, const GivenQuestion& question) {
    Flaw& flaw = flaws_[description];
    if (flaw.count++ == 0) flaw.first_place = question.place;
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

/// Makes a split of the questions that it is given: locates their answers, or checks that they can be scored.
class QuestionChecker {
 public:
  QuestionChecker(Split split, const config::Data& options)
      : split_(split),
        is_held_out_(split != source_of(split, options)),
        max_questions_(options.max_examples.value_or(kNoLimit)) {}

  void add(const GivenQuestion& given, const std::string& context) {
    if (std::ssize(corpus_.questions) >= max_questions_) return;
    SquadQuestion question{.reference = {.id = given.id, .version_2 = given.version_2}, .text = given.text};
    for (const GivenAnswer& answer : given.answers) question.reference.answers.push_back(answer.text);
    if (split_ == Split::kTrain ? !label(question, given, context) : !is_scored(given, context)) return;
    check_id(question.reference.id, given);
    if (std::exchange(last_context_, given.context) != given.context) corpus_.contexts.push_back(context);
    question.context = std::ssize(corpus_.contexts) - 1;
    corpus_.questions.push_back(std::move(question));
  }

  SquadCorpus finish() && {
    corpus_.warnings = flaws_.warnings();
    if (corpus_.questions.empty()) {
      std::string causes;
      for (const std::string& warning : corpus_.warnings) causes += "\n  " + warning;
      throw InputError("{} has no usable question; correct these:{}",
                       is_held_out_ ? "the held-out part of data.train" : key_of(split_), causes);
    }
    return std::move(corpus_);
  }

 private:
  /// Leaves out of training a question that lacks one of its parts.
  bool is_complete(const GivenQuestion& given, std::string_view context) {
    const bool is_empty = is_blank(given.text) || is_blank(context);
    const bool is_unmarked = given.answers.empty() && !given.is_impossible.value_or(given.version_2);
    if (is_empty || is_unmarked)
      flaws_.add(is_empty ? "left out for an empty question or context"
                          : "left out for having no answer, though not marked is_impossible",
                 given);
    return !is_empty && !is_unmarked;
  }

  /// A held-out question comes from a training file, so a flaw that those may have is no error.
  bool is_scored(const GivenQuestion& given, std::string_view context) {
    if (is_held_out_) return is_complete(given, context);
    if (!given.answers.empty() || given.version_2) return true;
    throw InputError(
        "{}{}answers is empty, so the question cannot be scored; give its answer, or set \"is_impossible\": "
        "true if it has none",
        given.place, given.is_row ? ": " : ".");
  }

  void check_id(std::string& id, const GivenQuestion& given) {
    const auto [earlier, is_new] = places_.try_emplace(id, given.place);
    if (is_new) return;
    if (split_ == Split::kEval && !is_held_out_) {
      throw InputError("{}{}id is {}, as at {}; predictions are keyed by id, so give each question its own",
                       given.place, given.is_row ? ": " : ".", json_quote(id), earlier->second);
    }
    if (is_held_out_) id += fmt::format(" #{}", corpus_.questions.size() + 1);
    flaws_.add("kept although an earlier one has the same id", given);
  }

  /// Sets the span that `question` is to learn. Returns false if the question must be left out.
  bool label(SquadQuestion& question, const GivenQuestion& given, std::string_view context) {
    if (!is_complete(given, context)) return false;
    if (given.is_impossible == true || given.answers.empty()) return true;
    std::optional<Location> best;
    for (const GivenAnswer& answer : given.answers) {
      const std::optional<Location> location = locate_answer(context, answer.text, answer.start);
      if (location && (!best || (location->as_stated && !best->as_stated))) best = location;
    }
    if (!best) {
      flaws_.add("left out because the answer is not at answer_start and has no other sure place", given);
      return false;
    }
    // A table need not say where an answer starts.
    if (!best->as_stated && (!given.is_row || given.answers.front().start))
      flaws_.add("whose answer_start was wrong and has been corrected", given);
    corpus_.recounted_line_ends = corpus_.recounted_line_ends || best->by_line_ends;
    question.answer = best->range;
    return true;
  }

  Split split_;
  bool is_held_out_;  ///< By data.eval_fraction.
  std::int64_t max_questions_;
  std::int64_t last_context_ = -1;
  SquadCorpus corpus_;
  Flaws flaws_;
  std::unordered_map<std::string, std::string> places_;  ///< Of each id.
};

/// The questions of one context are held out together.
template <class Questions>
std::vector<std::int64_t> questions_of(Split split, const Questions& all, const config::Data& options) {
  std::vector<std::uint64_t> groups;
  groups.reserve(all.contexts.size());
  for (const std::string& context : all.contexts) groups.push_back(group_of(context));
  std::vector<Example> examples;
  examples.reserve(all.questions.size());
  for (const auto& question : all.questions) examples.push_back({.group = groups[question.context]});
  return examples_of(split, examples, options);
}

SquadCorpus synthetic_questions(Split split, const config::Data& options) {
  const SquadCorpus all = synthetic_squad(source_of(split, options), examples_to_read(options));
  SquadCorpus corpus;
  for (const std::int64_t index : questions_of(split, all, options)) {
    SquadQuestion& question = corpus.questions.emplace_back(all.questions[index]);
    corpus.contexts.push_back(all.contexts[std::exchange(question.context, std::ssize(corpus.contexts))]);
    if (split == Split::kEval) question.answer.reset();
  }
  return corpus;
}

/// What to do about `path`, which does not exist.
std::string advice_for_missing_squad(const fs::path& path, Split split) {
  const fs::path name = path.filename();
  const bool version_2 = name == "train-v2.0.json" || name == "dev-v2.0.json";
  const bool official = version_2 || name == "train-v1.1.json" || name == "dev-v1.1.json";
  const auto folder = official ? std::optional(path.lexically_normal().parent_path()) : std::nullopt;
  return advise_download(version_2 ? "squad2" : "squad", "data/squad", folder, split);
}

std::string describe_lack_of_squad(const fs::path& folder, Split split) {
  return fmt::format("{}: the folder {} has no .json or .json.gz file, and no table; name a SQuAD file",
                     key_of(split), folder.string());
}

bool is_json_file(const fs::path& file) { return extension_of(file) == ".json"; }

/// The hub keeps a data set's files in a subfolder such as plain_text. Others, such as predictions, are not
/// data.
bool holds_hub_files(const fs::path& folder) {
  std::error_code error;
  bool has_parquet = false;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (is_json_file(entry->path())) return false;
    has_parquet = has_parquet || extension_of(entry->path()) == ".parquet";
  }
  return has_parquet;
}

}  // namespace

const DataFormat kSquadFormat{
    .is_data = [](const fs::path& file, Split /*split*/) { return is_named_table(file); },
    .enters = holds_hub_files,
    .advice_for_missing = advice_for_missing_squad,
    .describe_lack = describe_lack_of_squad,
    .is_preferred = is_json_file};

std::vector<SquadFile> read_squad_files(std::span<const DataFile> files) {
  std::vector<SquadFile> read;
  for (const DataFile& file : files) {
    refuse_unread_table(file.path);
    read.push_back({file.path, read_file(file.path, kMaxLoadedBytes)});
  }
  return read;
}

SquadCorpus parse_squad(std::vector<SquadFile> files, Split split, const config::Data& options,
                        const SquadColumns& columns) {
  if (files.empty()) return synthetic_questions(split, options);
  GivenQuestions given;
  for (SquadFile& file : files) {
    if (has_question_rows(file, columns)) {
      read_question_rows(file.path, columns, split, given);
    } else {
      read_articles(std::move(file), split, given);
    }
  }
  // The cap counts only the questions that are kept.
  QuestionChecker checker(split, options);
  for (const std::int64_t index : questions_of(split, given, {.eval_fraction = options.eval_fraction}))
    checker.add(given.questions[index], given.contexts[given.questions[index].context]);
  return std::move(checker).finish();
}

SquadScore score_predictions_file(const fs::path& path, const config::Config& config,
                                  const SquadColumns& columns) {
  const std::vector<DataFile> files = list_files(source_of(Split::kEval, config.data), kSquadFormat, config);
  SquadCorpus corpus = parse_squad(read_squad_files(files), Split::kEval, config.data, columns);
  std::vector<Reference> references;
  references.reserve(corpus.questions.size());
  for (SquadQuestion& question : corpus.questions) references.push_back(std::move(question.reference));

  const SquadScore score = score_predictions(references, read_predictions(path));
  if (score.missing == score.count) {
    throw InputError(
        "{} answers none of the {} questions of data.eval (the first has the id {}); set data.eval "
        "to the data that it was made for",
        path.string(), format_count(score.count), references.front().id);
  }
  if (score.missing > 0) {
    log::warn("{} lacks {} of the {} questions; they score 0", path.string(), format_count(score.missing),
              format_count(score.count));
  }
  return score;
}

}  // namespace dstrain::data
