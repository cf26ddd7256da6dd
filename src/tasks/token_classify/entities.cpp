#include "tasks/token_classify/entities.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace dstrain::tasks::token_classify {
namespace {

struct Tag {
  explicit Tag(std::string_view name) : type(name) {
    constexpr std::string_view kPrefixes = "BIESLUO";
    const auto letter =
        static_cast<char>(name.empty() ? 0 : std::toupper(static_cast<unsigned char>(name.front())));
    has_prefix = kPrefixes.find(letter) != std::string_view::npos &&
                 (name.size() == 1 || name[1] == '-' || name[1] == '_');
    if (!has_prefix) return;
    type = name.substr(std::min<std::size_t>(name.size(), 2));
    is_outside = letter == 'O';
    begins = letter == 'B' || letter == 'S' || letter == 'U';
    ends = letter != 'B' && letter != 'I';
  }

  std::string_view type;
  bool has_prefix = false;
  bool is_outside = false;
  bool begins = false;
  bool ends = false;
};

double percent(double part, double whole) { return whole > 0 ? 100 * part / whole : 0; }

}  // namespace

std::vector<Entity> entities_of(std::span<const std::int32_t> tags, const Classes& classes) {
  std::vector<Entity> entities;
  bool is_open = false;
  for (std::size_t word = 0; word < tags.size(); ++word) {
    const Tag tag(classes.names().at(tags[word]));
    if (!tag.is_outside) {
      if (!is_open || tag.begins || tag.type != entities.back().type)
        entities.push_back({word, word, tag.type});
      entities.back().end = word + 1;
    }
    is_open = !tag.ends;
  }
  return entities;
}

Evaluation score_entities(std::span<const ClassOutcome> words, std::span<const std::int64_t> sentence_starts,
                          const Classes& classes) {
  std::vector<std::int32_t> labels;
  std::vector<std::int32_t> guesses;
  double loss = 0;
  double right_words = 0;
  for (const ClassOutcome& word : words) {
    labels.push_back(word.label);
    guesses.push_back(word.guess);
    loss += word.loss;
    right_words += word.label == word.guess ? 1 : 0;
  }
  double wanted = 0;
  double found = 0;
  double right = 0;
  for (std::size_t i = 0; i < sentence_starts.size(); ++i) {
    const std::int64_t first = sentence_starts[i];
    const std::int64_t count =
        (i + 1 < sentence_starts.size() ? sentence_starts[i + 1] : std::ssize(words)) - first;
    const std::vector<Entity> labelled = entities_of(std::span(labels).subspan(first, count), classes);
    wanted += static_cast<double>(labelled.size());
    for (const Entity& entity : entities_of(std::span(guesses).subspan(first, count), classes)) {
      ++found;
      right += std::ranges::binary_search(labelled, entity) ? 1 : 0;
    }
  }
  const auto word_count = static_cast<double>(words.size());
  return {std::ssize(sentence_starts),
          {{"loss", loss / word_count},
           {"precision", percent(right, found)},
           {"recall", percent(right, wanted)},
           {"f1", percent(2 * right, found + wanted)},
           {"accuracy", percent(right_words, word_count)}}};
}

void refuse_odd_tags(const FoundLabels& tags) {
  using Label = FoundLabels::Label;
  const auto is_number = [](const Label& tag) {
    return tag.name.find_first_not_of("-0123456789") == std::string::npos;
  };
  if (std::ranges::all_of(tags.used, is_number)) {
    throw InputError(
        R"({}: the tags are numbers, and only their names show where entities are. List those in order in )"
        R"(data.labels, such as ["O", "B-PER", "I-PER"])",
        tags.used.front().place);
  }
  const auto usual = std::ranges::find_if(
      tags.used, [](const Label& tag) { return tag.name.starts_with("B-") || tag.name.starts_with("I-"); });
  const auto odd = std::ranges::find_if(
      tags.used, [](const Label& tag) { return !Tag(tag.name).has_prefix || tag.name.front() > 'Z'; });
  if (usual == tags.used.end() || odd == tags.used.end()) return;
  throw InputError(
      "{}: the tag {} is not O, and has no prefix as {} has. Correct the line, or if it is meant, list every "
      "tag in data.labels",
      odd->place, quote_label(odd->name), quote_label(usual->name));
}

}  // namespace dstrain::tasks::token_classify
